"""Cannot be imported on node 1."""

import os

if os.environ["NODE"] == "1":
    import only_on_node_0  # noqa: F401


def test_needy():
    pass
