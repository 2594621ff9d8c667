import os

from pytest_distgpu._launch.devices import choice, inventory
from pytest_distgpu._launch.template import server

inventory.take = lambda: choice.Inventory((choice.Gpu("0", "0"),))
plain = server._Server._fork


def fork(self, *arguments):
    if os.path.exists("broken"):
        raise ZeroDivisionError("a bug in the template")
    plain(self, *arguments)


server._Server._fork = fork
