"""Sharded tensors."""
