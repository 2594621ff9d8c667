"""Writes down the delays of each rank."""

import json
import pathlib

import torch.distributed as dist

from pytest_distgpu._check import jitter


def test_schedule(with_comms, rank, monkeypatch):
    delays = []
    monkeypatch.setattr(jitter, "sleep", delays.append)
    for call in range(30):
        dist.barrier()
        delays.append(call)
    pathlib.Path(f"delays-{rank}").write_text(json.dumps(delays))
