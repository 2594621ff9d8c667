"""A plugin that makes pytest look like one that has changed its private names."""

import _pytest.debugging
import _pytest.main

del _pytest.debugging._enter_pdb
plain = _pytest.main.Session._collect_path
_pytest.main.Session._collect_path = lambda self, path, cache: plain(self, path, cache)
