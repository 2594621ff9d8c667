"""Starts `python -m pytest` as a fork of a process that has already imported pytest and torch.

Importing torch takes longer than most inner runs do. Each run is still a process of its own, with
its own directory, environment and output, and it imports the plugin itself.

multiprocessing's fork server would not do: its children inherit a parent process and a start method
that the inner tests would see.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys

LONGEST_REQUEST = 200_000  # bytes


class ForkServer:
    """The client's handle on a server. It serves one run at a time."""

    def __init__(self, env):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # -c, since a script would have this directory on its path.
            code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
            self._process = subprocess.Popen(
                [sys.executable, "-c", code], stdin=theirs, env=env, cwd=os.sep
            )

    def run(self, args, cwd, env, timeout):
        """Returns the run's exit code, and its stdout and stderr as one text."""
        request = json.dumps([args, str(cwd), env]).encode()
        output, theirs = os.pipe()
        socket.send_fds(self._socket, [request], [theirs])
        os.close(theirs)
        pid = int(self._socket.recv(32))
        try:
            text = subprocess.check_output(["cat"], stdin=output, timeout=timeout)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        finally:
            os.close(output)
            code = int(self._socket.recv(32))
        return code, text.decode(errors="replace")

    def close(self):
        self._process.kill()
        self._process.wait()
        self._socket.close()


def serve():
    """Forks for each request, until the client goes away. Returns the request, in the fork."""
    client = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    while True:
        request, fds, _, _ = socket.recv_fds(client, LONGEST_REQUEST, 1)
        if not request:
            os._exit(0)
        if (pid := os.fork()) == 0:
            client.close()
            os.dup2(fds[0], 1)
            os.dup2(fds[0], 2)
            os.close(fds[0])
            return json.loads(request)
        os.close(fds[0])
        client.send(b"%d" % pid)
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def become_pytest(args, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [os.getcwd(), *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv[1:] = args
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.path.remove("")
    gc.disable()
    for name in ("torch", "pytest"):  # in the other order, a plugin would seem to have loaded torch
        importlib.import_module(name)

    gc.freeze()  # or each run's collections would copy every page that holds an object
    gc.enable()
    become_pytest(*serve())
