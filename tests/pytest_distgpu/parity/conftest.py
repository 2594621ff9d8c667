import torch._dynamo  # noqa: F401  (every optimizer imports it, and this way the ranks inherit it)
