import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.all_reduce(total := torch.tensor(1.0).cuda())
print(total)
dist.destroy_process_group()
