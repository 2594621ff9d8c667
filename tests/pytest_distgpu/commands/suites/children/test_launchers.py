"""One small job for each launcher, with new interpreters."""

import subprocess
import sys

import programs
import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def test_torchrun_in_a_shell_that_exits_with_0():
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=gpu"
    subprocess.run(["sh", "-c", f'"$0" -m {torchrun} programs.py deserter; true', sys.executable])


def test_accelerate_launch(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, accelerate\n"
        "state = accelerate.PartialState()\n"
        "ranks = accelerate.utils.gather(torch.tensor([state.process_index], device='cuda'))\n"
        "state.print(state.backend, state.device, ranks.tolist())\n"
        "state.destroy_process_group()\n"
    )
    # It counts the GPUs, and with none would run one process on the CPU.
    launch = "accelerate.commands.launch", "--rdzv_backend=c10d", "--main_process_port=0"
    said = subprocess.check_output([sys.executable, "-m", *launch, script], text=True)
    assert said == "nccl cuda:0 [0, 1]\n"


def test_mp_spawn():
    torch.multiprocessing.spawn(programs.as_rank, (programs.no_wait, programs.new_store()), 2)
