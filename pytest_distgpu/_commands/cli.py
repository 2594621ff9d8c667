"""The `distgpu` command. It never imports torch, which would hold up the command that it runs."""

from __future__ import annotations

import argparse
import dataclasses
import os
import signal
import sys
from collections.abc import Sequence

from .._core import notices, procfs, settings, simulation
from .._core.errors import BadInput
from . import machine, report
from .children import Child
from .watcher import News, Watcher

_NOT_EXECUTABLE, _NOT_FOUND, _BY_SIGNAL = 126, 127, 128  # exit statuses, as a shell has them
_SI_KERNEL = 0x80  # the `si_code` of a signal from the terminal; see sigaction(2)
_STILL_FOR = 1.0  # seconds
_EXAMPLE = "distgpu run --gpus 8 -- torchrun --nproc-per-node 8 train.py"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser("distgpu", description="Tools of pytest-distgpu.")
    run = parser.add_subparsers(metavar="run", required=True).add_parser(
        "run",
        usage="distgpu run [options] -- COMMAND [ARGUMENT ...]",
        help="run a command on simulated GPUs",
        description="Runs a command on simulated GPUs, and checks its collectives and streams. "
        "Exits with the command's status, or with 1 after a finding.",
        epilog=f"Example: {_EXAMPLE}",
        allow_abbrev=False,
    )
    run.add_argument("--gpus", default="8", metavar="N", help="how many (default: 8)")
    run.add_argument("--gpu-memory", default="80GiB", metavar="SIZE", help="each (default: 80GiB)")
    run.add_argument(
        "--allow-races-in",
        action="append",
        default=[],
        metavar="MODULE",
        help="list the races of this package or module, and make no finding of them",
    )
    run.add_argument(
        "--no-strict", action="store_true", help="look for no races, and waive NCCL's rules"
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    asked, unknown = parser.parse_known_args(arguments)
    command = asked.command[1:] if asked.command[:1] == ["--"] else asked.command
    try:
        if unknown:
            raise BadInput(f"the option {unknown[0]} is unknown: see distgpu run --help")
        given = _simulation(asked)
        if not command or not command[0]:
            raise BadInput(f"the command is missing: give it after --, as in {_EXAMPLE}")
        if not procfs.LINUX:
            raise BadInput("simulated GPUs need Linux")
    except BadInput as error:
        run.error(str(error))
    return _run(command, given)


def _simulation(asked: argparse.Namespace) -> simulation.Simulation:
    return simulation.Simulation(
        settings.gpu_count("--gpus", asked.gpus),
        settings.byte_size("--gpu-memory", asked.gpu_memory),
        strict=False if asked.no_strict else None,
        allow_races_in=settings.modules("--allow-races-in", asked.allow_races_in),
        owner=os.urandom(8).hex(),
        measure=True,
    )


def _run(command: list[str], given: simulation.Simulation) -> int:
    endings = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    signals = {*endings, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the status would be lost
    # Before the watcher's thread starts, so that it blocks them too.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    with machine.offered(given) as directory:
        watcher = Watcher(directory)
        simulation.pass_on(dataclasses.replace(given, directory=directory))
        try:
            # Python ignores these two, and a program expects them to end it.
            defaults = signal.SIGPIPE, signal.SIGXFSZ
            pid = os.posix_spawnp(
                command[0], command, os.environ, setsigmask=mask, setsigdef=defaults
            )
        except OSError as error:
            watcher.close()
            return _cannot_start(command[0], error)
        still = ""
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(signals)
            if received.si_signo in endings and not still:
                still = report.whereabouts(watcher.standing_still(_STILL_FOR))
            if received.si_signo != signal.SIGCHLD and not _has_reached(pid, received):
                os.kill(pid, received.si_signo)
        children, killed = watcher.end(given.owner)
        news = watcher.take_news()
        watcher.close()
    if killed:
        notices.add("the processes that the command left running were killed")
    code = os.waitstatus_to_exitcode(ended[1])
    status = code if code >= 0 else _BY_SIGNAL - code
    if status and not news.findings:
        notices.add(f"the command ended with status {status}")
    _print_report(children, news, still, given)
    return 1 if news.findings else status


def _has_reached(pid: int, received: signal.struct_siginfo) -> bool:
    """Whether the terminal has sent this signal to the command too.

    It signals its foreground process group, which a command such as timeout(1) leaves. A hangup
    goes to the session's leader alone; see setsid(2).
    """
    if received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid():
        return False
    return received.si_code == _SI_KERNEL and os.getpgid(pid) == os.getpgrp()


def _cannot_start(program: str, error: OSError) -> int:
    if not isinstance(error, FileNotFoundError):
        text, status = f"{error.strerror}", _NOT_EXECUTABLE
    elif os.sep in program:
        text, status = "it, or the interpreter in its first line, does not exist", _NOT_FOUND
    else:
        text, status = "there is no such command in PATH", _NOT_FOUND
    if program.endswith(".py"):
        text += f". For a script, use: distgpu run -- python {program}"
    elif " " in program:
        text += ". No shell is involved: give each argument by itself, or use sh -c '...'"
    print(f"distgpu: cannot run {program!r}: {text}", file=sys.stderr)
    return status


def _print_report(
    children: list[Child], news: News, still: str, given: simulation.Simulation
) -> None:
    parts = report.tables(children, given.memory)
    # The lines are made for pytest's summary, which names tests there.
    lines = [line.replace("{} ({names})", "a job", 1) for line in news.summary_lines]
    lines += [*news.unsupported, *notices.take()]
    if not children:
        lines.append(
            "no process was checked. For that, a program must import torch in a Python that has "
            "pytest-distgpu installed. pytest checks its own tests."
        )
    elif not news.findings:
        lines.append("no finding. The GPUs were simulated.")
    else:
        lines.append(
            "where a report names strict=False or distgpu_allow_races_in, this command has "
            "--no-strict and --allow-races-in"
        )
    if still:
        parts.append(f"distgpu: interrupted\n{still}")
    parts += [f"distgpu: {found.summary}\n{found.text}".rstrip() for found in news.findings]
    parts.append("\n".join(f"distgpu: {line}" for line in dict.fromkeys(lines)))
    print("".join(f"\n{part}\n" for part in parts if part), end="", file=sys.stderr)
