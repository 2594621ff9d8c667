"""Open descriptors and memory of pytest and the template over many tests, beside plain tests.

python benchmarks/long_run.py [COUNT]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = """
import os, pathlib, pytest, torch, torch.distributed as dist

@pytest.mark.parametrize("index", range({count}))
def test_ranks(with_comms, index):
    dist.all_reduce(torch.ones(1, device=with_comms.device))
    if index == 0:
        pathlib.Path("template").write_text(str(os.getppid()))

@pytest.mark.parametrize("index", range({count}))
def test_plain(index):
    torch.ones(1)
"""
CONFTEST = """
import itertools, pathlib, psutil

done = itertools.count(1)

def pytest_runtest_logfinish():
    if (count := next(done)) % ({count} // 5) == 0:
        pids = [None, *(int(file.read_text()) for file in pathlib.Path().glob("template"))]
        processes = zip(("pytest", "template"), map(psutil.Process, pids))
        print(f"\\n>{{count:6}} tests", *(
            f"{{name}}: {{p.num_fds()}} descriptors, {{p.memory_info().rss / 2**20:.1f}} MiB"
            for name, p in processes
        ), sep="   ")
"""

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(TESTS.format(count=count))
        Path(folder, "conftest.py").write_text(CONFTEST.format(count=count))
        for name in ("test_ranks", "test_plain"):
            command = [sys.executable, "-m", "pytest", "-qs", "-pdistgpu", f"test_it.py::{name}"]
            Path(folder, "template").unlink(missing_ok=True)
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stdout + done.stderr)
            rows = [line[1:] for line in done.stdout.splitlines() if line.startswith(">")]
            print(name, *rows, sep="\n")
