"""Only the count is made up. Leases, workers and ranks are real, and no test touches a device."""

import torch

torch.cuda.device_count = lambda: 8
