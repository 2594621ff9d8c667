"""NCCL, on top of gloo.

A group is torch's own `ProcessGroup`, whose backend for GPUs is a gloo one. Our kernels replace the
CUDA kernels of the c10d operators, which is below the collective check: it sees the calls that real
NCCL would get, and none of the gloo calls that carry them out.
"""
