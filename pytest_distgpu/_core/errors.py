"""The harness's exceptions."""


class RankFailure(Exception):
    """A rank failed, crashed or hung.

    Args:
        message: The report.
        rank: The rank at fault: the first, if several are, and None if none is.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class BadInput(ValueError):
    """A mark, option or argument that cannot work. The message gives the fix."""


class PeerFailed(Exception):
    """Raised in a rank that stops only because another one failed."""
