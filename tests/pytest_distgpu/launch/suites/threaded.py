"""Work that hangs in a fork of a process whose thread pool had started."""

import torch
import torch.distributed


def multiply_on_two_threads():
    torch.set_num_threads(2)
    assert (torch.ones(1000, 1000) @ torch.ones(1000, 1000)).sum() == 1e9
