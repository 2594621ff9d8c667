"""Counts descriptors and processes after each test."""

import json
from pathlib import Path

import psutil


def pytest_runtest_logfinish():
    me = psutil.Process()
    template = psutil.Process(int(Path("template").read_text()))
    counts = [me.num_fds(), template.num_fds(), len(template.children())]
    with open("counts", "a") as file:
        print(json.dumps(counts), file=file)
