"""Checks that the private names of `pytest_private.py` have the shape that we know."""

from __future__ import annotations

import linecache
import operator
import pkgutil
import re
import sys

import pytest

from .._core import shapes

# Each with the parameters that we pass by position or by name.
_IN_MODULES = {
    "_pytest._code.code:ExceptionChainRepr": ["chain"],
    "_pytest._code.code:ReprEntryNative": ["lines"],
    "_pytest._code.code:ReprFileLocation": ["path", "lineno", "message"],
    "_pytest._code.code:ReprTraceback": ["reprentries", "extraline", "style"],
    "_pytest.assertion:pytest_collection": ["session"],
    "_pytest.capture:MultiCapture": ["in_", "out", "err"],
    "_pytest.config:_prepareconfig": ["args", "plugins"],
    "_pytest.debugging:_enter_pdb": ["node", "excinfo", "rep"],
    "_pytest.outcomes:Skipped": ["_use_item_location"],
    "_pytest.skipping:Xfail": ["reason", "run", "strict", "raises"],
    "_pytest.skipping:evaluate_skip_marks": ["item"],
    "_pytest.skipping:xfailed_key": [],
    "pluggy:HookImpl": ["plugin", "plugin_name", "function", "hook_impl_opts"],
    "pytest:Config._do_configure": [],
    "pytest:FixtureDef.cache_key": ["request"],
    "pytest:FixtureDef.execute": ["request"],
    "pytest:FixtureDef.finish": ["request"],
    "pytest:Function._initrequest": [],
    "pytest:Session._collect_path": ["path", "path_cache"],
}
# Attributes of objects that do not exist yet, by the module whose source must speak of them.
_IN_SOURCES = {
    "_pytest.capture": ["_global_capturing", "_method", "targetfd_save", "tmpfile"],
    "_pytest.fixtures": ["_arg2fixturedefs", "_finalizers", "_fixture_defs", "cached_result"],
    "_pytest._io.terminalwriter": ["_file"],
    "_pytest.logging": [
        "_LiveLoggingStreamHandler",
        "log_cli_handler",
        "log_cli_level",
        "log_file_handler",
        "log_file_level",
        "report_handler",
    ],
    "_pytest.monkeypatch": ["_setattr", "_setitem"],
    "_pytest.python": ["_calls", "_idlist", "_request"],
    "_pytest.tmpdir": ["_basetemp", "_given_basetemp", "_tmp_path_factory"],
}
_OF_AN_ITEM = (
    "config.hook.pytest_plugin_registered._add_hookimpl",
    "config.hook.pytest_plugin_registered._call_history",
    "config.hook.pytest_plugin_registered._hookimpls",
    "config.hook.pytest_plugin_registered._remove_plugin",
    "config.pluginmanager._conftest_plugins",
    "session._fixturemanager._getautousenames",
    "session._fixturemanager.getfixturedefs",
    "session._initialpaths",
    "session._initialpaths_with_parents",
    "session._setupstate.teardown_exact",
)
_OF_A_FUNCTION = (
    "_fixtureinfo.argnames",
    "_fixtureinfo.initialnames",
    "_fixtureinfo.name2fixturedefs",
)


def missing_names(item: pytest.Item) -> list[str]:
    """The private names that this pytest lacks, or has in another shape."""
    missing = []
    for name, wanted in _IN_MODULES.items():
        try:
            found = pkgutil.resolve_name(name)
            if not wanted or [p for p in shapes.parameters(found) if p in wanted] == wanted:
                continue
        except (ImportError, AttributeError):
            pass
        signature = f"({', '.join(wanted)})" if wanted else ""
        missing.append(name.replace(":", ".") + signature)
    for module, names in _IN_SOURCES.items():
        source = "".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", "")))
        missing += [f"{module}.{n}" for n in names if source and not re.search(rf"\b{n}\b", source)]
    for path in _OF_AN_ITEM + _OF_A_FUNCTION * isinstance(item, pytest.Function):
        try:
            operator.attrgetter(path)(item)
        except AttributeError:
            missing.append(f"item.{path}")
    return missing
