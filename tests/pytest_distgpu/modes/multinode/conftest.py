"""Two machines for an inner suite: network namespaces where allowed, else loopback."""

import contextlib
import socket
import subprocess
from dataclasses import dataclass

import pytest


@dataclass
class Machine:
    host: str
    address: str
    enter: tuple = ()  # runs a command there


def _namespaces(stack):
    """Each has a name of its own and one end of a cable. The real network is left untouched."""
    machines, holders = [], []
    for number, host in enumerate(("alpha", "beta"), 1):
        # It lives until its stdin closes, so it ends with us however we end.
        script = f"hostname {host} && echo ready && exec cat"
        command = ["unshare", "--net", "--uts", "sh", "-c", script]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not stack.enter_context(holder).stdout.readline():
            raise PermissionError("unshare")
        holders.append(str(holder.pid))
        enter = ("nsenter", "--net", "--uts", "--target", holders[-1])
        machines.append(Machine(host, f"192.0.2.{number}", enter))

    def ip(machine, words):
        subprocess.run([*machine.enter, "ip", *words.split()], check=True)

    ip(machines[0], f"link add cable type veth peer name cable netns {holders[1]}")
    for machine in machines:
        ip(machine, f"address add {machine.address}/24 dev cable")
        ip(machine, "link set cable up")
        ip(machine, "link set lo up")
    return machines


@pytest.fixture(scope="session")
def machines():
    with contextlib.ExitStack() as stack:
        try:
            found = _namespaces(stack)
        except (OSError, subprocess.CalledProcessError):
            found = [Machine(socket.gethostname(), "127.0.0.1")] * 2
        yield found


@pytest.fixture(scope="session")
def run_nodes(machines):
    """Runs a suite on each node, and returns their Runs. Inner code finds its node in $NODE.

    With `torchrun=False` the nodes get torchrun's variables but no agent, which saves an import
    of torch each; node 0 then opens the store, as under an agent that does not share its own.
    """

    def run(suite, *args, nodes=2, torchrun=True, env=(), meanwhile=None):
        with contextlib.ExitStack() as stack:
            holder = stack.enter_context(socket.socket())
            holder.bind(("127.0.0.1", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            master, port = machines[0].address, holder.getsockname()[1]
            processes = []
            for node in range(nodes):
                own = {"NODE": node, **dict(env)}
                command = [*machines[min(node, 1)].enter, suite.python()]
                if torchrun:
                    command += ["-m", "torch.distributed.run", f"--nnodes={nodes}"]
                    command += [f"--node-rank={node}", "--nproc-per-node=1"]
                    command += [f"--master-addr={master}", f"--master-port={port}"]
                else:
                    own.update(RANK=node, GROUP_RANK=node, WORLD_SIZE=nodes, GROUP_WORLD_SIZE=nodes)
                    own.update(MASTER_ADDR=master, MASTER_PORT=port)
                command += ["-m", "pytest", "--distgpu-multinode"]
                own = {name: str(value) for name, value in own.items()}
                processes.append(suite.start(*args, command=command, env=own))
                stack.callback(processes[-1].kill)
            if meanwhile:
                meanwhile(processes)
            return [suite.finish(process) for process in processes]

    return run
