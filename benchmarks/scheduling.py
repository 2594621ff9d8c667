"""Gives a benchmark's ranks the scheduling policy that a training job has."""

import os
import sys


def as_in_a_job(comms, function, *args):
    """Calls `function(comms, *args)` with every thread out of the harness's SCHED_BATCH."""
    if sys.platform == "linux":
        for thread in os.listdir("/proc/self/task"):
            os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))
    return function(comms, *args)
