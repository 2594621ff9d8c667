"""Other ways to run tests. Each is a plugin that only its option loads."""
