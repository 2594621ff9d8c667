"""Watches and judges the children of a test or of `distgpu run`. `_child` is their side."""
