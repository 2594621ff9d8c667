"""The exception of `assert_resumes`."""


class ResumeError(AssertionError):
    """A job does not resume correctly after a crash.

    Attributes:
        kept: The folder that keeps the crash state, for `assert_resumes(replay=...)`.
    """

    __module__ = "pytest_distgpu"  # as tracebacks name it

    def __init__(self, message: str, kept: str | None = None) -> None:
        super().__init__(message)
        self.kept = kept
