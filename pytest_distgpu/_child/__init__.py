"""What runs in a *child*: a process that a test or `distgpu run` starts, by any launcher.

A child gets simulated GPUs when it imports torch, and connects to the watcher in `_commands`.
Children that open a default group together are the ranks of one *job*.
"""
