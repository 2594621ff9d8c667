"""How busy leases keep eight devices on a mixed suite, and what a lease costs.

Workers are real processes with real locks. A test is a sleep, so no GPU is needed.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time

from pytest_distgpu._launch.devices import lease_queue
from pytest_distgpu._launch.devices.leases import lease

KEYS = [str(index) for index in range(8)]
SHARES = {1: 50, 2: 30, 4: 15, 8: 5}  # percent of tests, by the GPUs they need
fork = multiprocessing.get_context("fork")


def run_test(test):
    gpus, seconds = test
    asked = time.monotonic()
    with lease("gpu", KEYS, gpus, "benchmark", print):
        began = time.monotonic()
        time.sleep(seconds)
        return gpus, asked, began, time.monotonic()


def run_suite(suite, workers, overtakes):
    """The share of device time in use from first start to last end, and the longest wait."""
    lease_queue.MAX_OVERTAKES = overtakes
    with fork.Pool(workers) as pool:
        gpus, asked, began, ended = zip(*pool.imap_unordered(run_test, suite), strict=True)
    busy = sum(n * (end - start) for n, start, end in zip(gpus, began, ended, strict=True))
    longest = max(start - ask for ask, start in zip(asked, began, strict=True))
    return busy / (len(KEYS) * (max(ended) - min(began))), longest


def uncontended():
    began = time.perf_counter()
    with lease("cpu", KEYS, 2, "benchmark", print):
        pass
    return time.perf_counter() - began


def hand_over(pool):
    with lease("cpu", KEYS, 8, "benchmark", print):
        waiter = pool.apply_async(time_of_lease)
        time.sleep(0.03)
        released = time.monotonic()
    return waiter.get() - released


def time_of_lease():
    with lease("cpu", KEYS, 8, "benchmark", print):
        return time.monotonic()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=400)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    sizes = draw.choices(list(SHARES), list(SHARES.values()), k=options.tests)
    suite = [(gpus, draw.uniform(0.05, 0.25)) for gpus in sizes]
    policies = {"bounded overtaking": lease_queue.MAX_OVERTAKES, "strict order": 0}

    cost = statistics.median(uncontended() for _ in range(1000))
    print(f"uncontended lease and release: {cost * 1e3:.2f} ms")
    with fork.Pool(1) as pool:
        delay = statistics.median(hand_over(pool) for _ in range(30))
    print(f"hand-over to a waiter: {delay * 1e3:.2f} ms")
    for workers in options.workers:
        for name, overtakes in policies.items():
            busy, longest = run_suite(suite, workers, overtakes)
            print(f"{workers} workers, {name}: {busy:.1%} busy, longest wait {longest:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DISTGPU_LEASE_DIR"] = directory
        main()
