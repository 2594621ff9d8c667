"""Fixtures for tests on a 2-D device mesh."""
