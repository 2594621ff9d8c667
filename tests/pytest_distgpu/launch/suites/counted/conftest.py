"""Counts descriptors and processes after each test."""

import json

import psutil


def pytest_runtest_logfinish():
    me = psutil.Process()
    (template,) = me.children()
    counts = [me.num_fds(), template.num_fds(), len(template.children())]
    with open("counts", "a") as file:
        print(json.dumps(counts), file=file)
