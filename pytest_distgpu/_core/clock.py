"""The harness's clock."""

import time

# Tests replace the clock (freezegun, monkeypatch); ours must keep running.
clock = time.perf_counter
