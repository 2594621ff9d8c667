"""The code whose coverage is measured."""


def step(rank, how):
    if rank == 1:  # noqa: SIM108 (the branches are what is measured)
        value = "one"
    else:
        value = "zero"
    return value


def before_failing():
    return 1  # line: before_failing


def before_hanging():
    return 1  # line: before_hanging


def in_run():
    return 1  # line: in_run


def never():
    return 1  # line: never
