"""Notes each import of a module in a file beside this one."""

import os


def note(name):
    with open(os.path.join(os.path.dirname(__file__), "imports.log"), "a") as log:
        print(name, file=log)
    return os.getpid()
