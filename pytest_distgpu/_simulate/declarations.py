"""What torch declares of its operators' kernels, in the native_functions.yaml of every build.

Each function takes a name such as "aten::add.Tensor". The entries stay text, since torchgen's
own parser takes seconds, and needs PyYAML.
"""

from __future__ import annotations

import re
from importlib.resources import files

_FILE = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
_ENTRIES = dict(entry.split("(", 1) for entry in _FILE.read_text("utf-8").split("\n- func: ")[1:])


def is_only_for_the_cpu(name: str) -> bool:
    keys = _dispatch_keys(name)
    return "CPU" in keys and "CUDA" not in keys and "Composite" not in keys


def wants_one_device(name: str) -> bool:
    """Whether torch checks the devices of the tensors before the CUDA kernel, with no exceptions.

    The source is gen_device_check() in torchgen/dest/register_dispatch_key.py.
    """
    is_unchecked = re.search(r"^  device_check: NoCheck", _entry(name), re.M)
    return not is_unchecked and bool(re.search(r"\bCUDA\b", _dispatch_keys(name)))


def _dispatch_keys(name: str) -> str:
    """The keys for which the operator has kernels, its own or those of its `out=` form."""
    entry = _entry(name)
    delegates = re.findall(r"^  structured_delegate: (\S+)", entry, re.M)
    keys = re.findall(r"^    (\w[\w, ]*):", entry, re.M)
    return ", ".join([*keys, *map(_dispatch_keys, delegates)])


def _entry(name: str) -> str:
    """It is empty for an operator that is not ATen's."""
    return _ENTRIES.get(name.removeprefix("aten::"), "")
