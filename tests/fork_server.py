"""A stand-in for `python` that starts as a fork of a process which has made the slow imports.

Importing torch takes longer than most inner runs do. So one *server* imports it, and a small
*client* takes Python's place in a command. The client hands its arguments, directory, environment,
open files, host name and network to a fork of the server. It passes signals on to that fork,
and ends as it ends. If the client is killed, so is the fork.

multiprocessing's fork server would not do: its children inherit a parent process and a start method
that the inner tests would see.
"""

# The client starts often, so other modules are imported where they are needed.
import marshal
import os
import signal
import socket
import sys

LONGEST_REQUEST = 200_000  # bytes
MOST_FILES = 32
NAMESPACES = ("/proc/self/ns/net", "/proc/self/ns/uts")
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT)


class ForkServer:
    """Starts a server that has imported `modules`. `python` is the path of its client."""

    def __init__(self, modules, env):
        import shlex
        import subprocess
        import tempfile
        from pathlib import Path

        self._directory = tempfile.TemporaryDirectory()  # which only this user can enter
        address = os.path.join(self._directory.name, "socket")
        self.python = os.path.join(self._directory.name, "python")
        client = shlex.join([sys.executable, "-I", "-S", __file__, address])
        Path(self.python).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        os.chmod(self.python, 0o700)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            # -c, since a script would have this directory on its path.
            code = f"import runpy; runpy.run_path({__file__!r})['serve']({listener.fileno()})"
            self._process = subprocess.Popen(
                [sys.executable, "-c", code, *modules],
                stdin=subprocess.PIPE,  # it ends when this closes, however we end
                pass_fds=[listener.fileno()],
                env=env,
                cwd=os.sep,
            )

    def close(self):
        self._process.communicate()
        self._directory.cleanup()


def be_client(address, *args):
    # The listing has a descriptor of its own, which is closed by now.
    files = [int(n) for n in os.listdir("/dev/fd") if os.path.lexists(f"/dev/fd/{n}")]
    namespaces = [os.open(path, os.O_RDONLY) for path in NAMESPACES]
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    request = marshal.dumps((args, os.getcwd(), dict(os.environ), files))
    socket.send_fds(server, [request], [*namespaces, *files])
    pid = int(server.recv(32))
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    code = int(server.recv(32))
    if code < 0:
        for number in PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def serve(fd):
    """Imports the modules in `sys.argv`, and forks for each client until stdin closes."""
    import gc
    import importlib
    import select

    sys.path.remove("")
    gc.disable()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # or each run's collections would copy every page that holds an object
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    with socket.socket(fileno=fd) as listener:
        while True:
            if 0 in select.select([0, listener], [], [])[0]:
                os._exit(0)
            client, _ = listener.accept()
            if os.fork() == 0:
                break
            client.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            client.send(b"%d" % pid)
            gone = select.poll()
            gone.register(client, select.POLLRDHUP)
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                if gone.poll(20):
                    os.kill(pid, signal.SIGKILL)
            client.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))
        finally:
            os._exit(0)
    with client:
        request, fds, _, _ = socket.recv_fds(client, LONGEST_REQUEST, MOST_FILES)
    args, cwd, env, numbers = marshal.loads(request)
    enter_namespaces(fds[: len(NAMESPACES)])
    renumber_files(fds[len(NAMESPACES) :], numbers)
    take_environment(cwd, env)
    run_as_python(*args)


def enter_namespaces(fds):
    import ctypes

    for path, fd in zip(NAMESPACES, fds, strict=True):
        if not os.path.samestat(os.stat(path), os.fstat(fd)):
            assert ctypes.CDLL(None).setns(fd, 0) == 0, path
        os.close(fd)


def renumber_files(fds, numbers):
    """Gives the client's files the descriptors that they have there."""
    import fcntl

    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


def take_environment(cwd, env):
    import tempfile

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # it was chosen by the server's TMPDIR
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))


def run_as_python(first, *rest):
    """Runs `-m MODULE`, `-c CODE` or a script, with its arguments. execnet puts `-u` first."""
    import runpy

    if first == "-u":
        run_as_python(*rest)
    elif first == "-m":
        sys.argv[:] = rest
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = first, *rest[1:]
        sys.path.insert(0, "")
        exec(rest[0], vars(sys.modules["__main__"]))
    else:
        sys.argv[:] = first, *rest
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        runpy.run_path(os.path.abspath(first), run_name="__main__")


if __name__ == "__main__":
    be_client(*sys.argv[1:])
