"""`--distgpu-multinode`: runs a test's ranks on the machines where torchrun started pytest."""
