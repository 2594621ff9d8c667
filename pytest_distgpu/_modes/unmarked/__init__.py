"""`--distgpu-unmarked=N`: runs a suite that was written for torchrun."""
