"""pytest inside a rank, where each fixture runs, and the private pytest names."""

# The name of a plugin that marks a second session, which a template or a rank has configured.
SECOND_SESSION = "distgpu-second-session"
# The name of the mark that we put on every distributed test.
LABEL = "distgpu"
