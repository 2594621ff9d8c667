"""`distgpu run`, through its console script."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import psutil
import pytest

PROGRAMS = Path(__file__).parent / "suites/children/programs.py"
DISTGPU = str(Path(sys.executable).with_name("distgpu"))


@pytest.fixture(autouse=True)
def _every_gpu_is_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def distgpu(*arguments, **options):
    command = [DISTGPU, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def line_of(name):
    lines = PROGRAMS.read_text().splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"# line: {name}"))


def start_lingering(directory):
    """Returns `distgpu run` and its two ranks, once those have come to their last line."""
    command = [DISTGPU, "run", "--", sys.executable, PROGRAMS, "lingers"]
    env = {**os.environ, "TMPDIR": str(directory)}
    process = subprocess.Popen(command, cwd=directory, env=env, stderr=subprocess.PIPE, text=True)
    while len(pids := list(directory.glob("pid-*"))) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process, [psutil.Process(int(file.name[4:])) for file in pids]


def living(processes):
    running = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    return [process for process in processes if process.pid in running]


def test_the_table_and_a_finding_in_a_program_that_is_all_installed_code(tmp_path):
    (tmp_path / "site-packages").mkdir()
    script = shutil.copy(PROGRAMS, tmp_path / "site-packages")
    command = sys.executable, script, "spike", "mismatch_in_backward"
    done = distgpu("run", "--gpus", 2, "--gpu-memory", "8 mib", "--", *command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    table = """
job 1:
rank  peak memory                    collective  calls  bytes
0     1 MiB of 8 MiB (12%) on GPU 0  all_reduce      1  1 KiB
                                     broadcast       3  3 KiB
1     2 MiB of 8 MiB (25%) on GPU 1  all_reduce      1  1 KiB
                                     broadcast       3  3 KiB
"""
    assert table in done.stderr
    assert "distgpu: collective mismatch in the reduce op of all_reduce" in done.stderr
    assert f"programs.py:{line_of('mismatch')}" in done.stderr
    assert "no finding" not in done.stderr


def test_input_output_arguments_and_status_pass_through():
    code = "import sys; print(input(), sys.argv[1:]); sys.exit(7)"
    arguments = ["$HOME; ls", "--", "--gpus", "é *"]
    done = distgpu("run", "--", sys.executable, "-c", code, *arguments, input="typed\n")
    assert (done.returncode, done.stdout) == (7, f"typed {arguments}\n")
    assert "no process was checked" in done.stderr


def test_a_signal_is_passed_on_and_the_ranks_lines_are_reported(tmp_path):
    process, ranks = start_lingering(tmp_path)
    time.sleep(2)  # ranks count as standing still after a second
    process.terminate()
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert "ranks 0-1 made no collective for" in said
    assert f"running at {PROGRAMS}:{line_of('lingers')}" in said
    assert "the processes that the command left running were killed" in said
    assert not living(ranks)
    assert not list(tmp_path.glob("distgpu-*"))


def test_children_do_not_outlive_a_killed_watcher(tmp_path):
    process, ranks = start_lingering(tmp_path)
    process.kill()
    process.communicate(timeout=60)  # until no process holds its stderr
    deadline = time.monotonic() + 60
    while living(ranks) or list(tmp_path.glob("distgpu-sim-*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_ctrl_c_reaches_the_command_once():
    code = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
print("ready", flush=True)
while signal.sigwait([signal.SIGINT, signal.SIGUSR1]) == signal.SIGINT:
    print("interrupt", flush=True)
"""
    with pexpect.spawn(DISTGPU, ["run", sys.executable, "-c", code], timeout=60) as terminal:
        terminal.expect("ready")
        terminal.kill(signal.SIGSTOP)  # so that a second SIGINT could not merge with the first
        terminal.sendintr()
        terminal.expect("interrupt")
        terminal.kill(signal.SIGUSR1)
        terminal.kill(signal.SIGCONT)
        assert b"interrupt" not in terminal.read()
    assert terminal.exitstatus == 0


def test_ctrl_c_reaches_a_command_in_a_process_group_of_its_own():
    command = ["run", "timeout", "100", "sh", "-c", "echo ready; exec sleep 100"]
    with pexpect.spawn(DISTGPU, command, timeout=60) as terminal:
        terminal.expect("ready")
        terminal.sendintr()
        terminal.read()
    assert terminal.exitstatus == 128 + signal.SIGINT


def test_a_hangup_reaches_the_command():
    with pexpect.spawn(DISTGPU, ["run", "sh", "-c", "echo ready; exec sleep 100"]) as terminal:
        terminal.expect("ready", timeout=60)
        (command,) = psutil.Process(terminal.pid).children()
        terminal.ptyproc.fileobj.close()
        command.wait(timeout=60)
        terminal.wait()


@pytest.mark.parametrize(
    "arguments, status, words",
    [
        (["run"], 2, "the command is missing: give it after --"),
        (["run", "--gpus", "many", "true"], 2, "--gpus is 'many': use a count from 1 to 64"),
        (["run", "--gpu-memory", "1 ton", "true"], 2, "--gpu-memory is '1 ton'"),
        (["run", "--gpu", "2", "true"], 2, "the option --gpu is unknown"),
        (["run", "no-such-command"], 127, "there is no such command in PATH"),
        (["run", PROGRAMS], 126, "For a script, use: distgpu run -- python"),
    ],
)
def test_bad_input(arguments, status, words):
    done = distgpu(*arguments)
    assert done.returncode == status
    assert words in done.stderr


def test_pytest_inherits_the_simulation(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest, torch\n"
        "@pytest.mark.world_size(3)\n"
        "@pytest.mark.gpu(3)\n"
        "def test(with_comms):\n"
        "    assert torch.cuda.get_device_properties(with_comms.device).total_memory == 1 << 30\n"
    )
    pytest_alone = "env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest"
    options = "-p", "pytest_distgpu._plugin.entry"
    done = distgpu("run", "--gpus=3", "--gpu-memory=1GiB", *pytest_alone, *options, cwd=tmp_path)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_import_torch_is_left_alone_with_no_simulation():
    code = """
import sys, torch
print([name for name in sys.modules if "distgpu" in name], torch.cuda.device_count())"""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert said == "['_distgpu_autoload'] 0\n"
