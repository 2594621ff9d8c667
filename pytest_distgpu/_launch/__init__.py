"""Starts, watches and ends sets of ranks. Knows nothing of pytest."""
