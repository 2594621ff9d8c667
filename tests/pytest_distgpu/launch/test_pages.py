"""A template learns which pages its ranks write to, and later ranks copy just those at once."""

import mmap
import subprocess
import sys

import pytest

# In a new interpreter, since it forks. Each fork prints the faults of its writes, and what it read.
PROGRAM = """
import mmap, os, resource, sys
from pytest_distgpu._launch.template import pages

if sys.argv[2] == "refused":
    pages._SYS_PROCESS_MADVISE = -1
memory = mmap.mmap(-1, 9000 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
memory.write(b"x" * len(memory))

def write(first):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for page in range(first, 9000, 3):
        memory[page * mmap.PAGESIZE] += 1
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

written = pages.WrittenPages(sys.argv[1])
for token in range(6):
    if os.fork() == 0:
        survey = written.in_rank(token)
        print(write(0), write(1 + token % 2), memory[:].count(b"x"), flush=True)
        survey()
        os._exit(0)
    os.wait()
    written.reaped(token)
"""


def can_populate():
    try:
        with mmap.mmap(-1, mmap.PAGESIZE) as page:
            page.madvise(23)
    except OSError:
        return False
    return sys.platform == "linux"


@pytest.mark.skipif(not can_populate(), reason="needs Linux 5.14")
@pytest.mark.parametrize("one_call", ["taken", "refused"])
def test_only_pages_that_all_ranks_wrote_to_are_copied_ahead(tmp_path, one_call):
    command = [sys.executable, "-c", PROGRAM, tmp_path, one_call]
    lines = subprocess.check_output(command, text=True).splitlines()
    by_all, by_some, untouched = zip(*(map(int, line.split()) for line in lines), strict=True)
    assert [faults >= 3000 for faults in by_all] == [True] * 4 + [False] * 2
    assert max(by_all[4:]) < 300
    assert min(by_some) >= 3000
    assert set(untouched) == {9000 * mmap.PAGESIZE - 6000}
    assert not list(tmp_path.iterdir())
