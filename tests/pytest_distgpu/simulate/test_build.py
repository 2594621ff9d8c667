"""Building the device. A stand-in compiler shows what becomes of a build, in no time."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_distgpu._core.errors import BadInput
from pytest_distgpu._simulate import build

COMPILER = """\
#!/bin/sh
for output; do :; done
echo run >> "$0.runs"
printf half > "$output"
[ -e "$0.kills" ] && kill -KILL $PPID
[ -e "$0.fails" ] && echo "device.cpp:1: no such luck" >&2 && exit 1
printf whole > "$output"
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    path = tmp_path / "a compiler"
    path.write_text(COMPILER)
    path.chmod(0o700)
    monkeypatch.setenv("CXX", f"'{path}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caché"))
    return path


def runs(compiler):
    return len(compiler.with_suffix(".runs").read_text().split())


def test_callers_share_one_build_and_one_line(compiler, capfd):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: build.library(), range(4)))
    assert (path.read_text(), runs(compiler)) == ("whole", 1)
    assert path.parent.stat().st_mode & 0o777 == 0o700
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("distgpu: building simulated GPUs for torch ")


def test_other_source_or_another_torch_is_built_anew(compiler, monkeypatch, tmp_path):
    paths = {build.library()}
    monkeypatch.setattr(build.torch.version, "git_version", "another")
    paths.add(build.library())
    (tmp_path / "csrc").mkdir()
    monkeypatch.setattr(build, "_SOURCES", tmp_path / "csrc")
    assert len({*paths, build.library()}) == runs(compiler) == 3


def test_a_killed_build_leaves_nothing_to_load(compiler):
    compiler.with_suffix(".kills").touch()
    program = "from pytest_distgpu._simulate import build; build.library()"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    compiler.with_suffix(".kills").unlink()
    path = build.library()
    assert (path.read_text(), list(path.parent.glob("*.partial"))) == ("whole", [])


def test_a_failed_build_shows_the_compilers_words(compiler):
    compiler.with_suffix(".fails").touch()
    for _ in range(2):
        with pytest.raises(BadInput, match=r"(?s)could not be built.*no such luck"):
            build.library()


def test_no_compiler(compiler):
    compiler.unlink()
    with pytest.raises(BadInput, match=r"apt-get install g\+\+"):
        build.library()


def test_a_cache_that_others_can_write_is_refused(compiler):
    os.chmod(build.library().parent, 0o777)
    with pytest.raises(BadInput, match="other users can write"):
        build.library()


def test_an_old_torch_is_refused(compiler, monkeypatch):
    monkeypatch.setattr(build.torch, "__version__", "2.10.0+cpu")
    with pytest.raises(BadInput, match=r"use torch 2\.11 to 2\.14"):
        build.library()
