"""Runs in pytest: options, marks, fixtures, items into jobs and outcomes into reports."""
