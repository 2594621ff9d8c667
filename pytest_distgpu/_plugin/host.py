"""pytest's terminal and fixtures, as ranks may use them."""

from __future__ import annotations

import codecs
import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from .._core.messages import FixtureValue, Note, Stream, WantFixture
from .._item import pytest_private
from .._launch.plan import Host
from .._verdict.output import encodable

_LONGEST_LINE = 8192  # a progress bar never ends its line


def write_line(config: pytest.Config, text: str) -> None:
    write(config, text, new_line=True)


def write(config: pytest.Config, text: str, new_line: bool = False) -> None:
    capture: Any = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        # An xdist worker's stderr, unlike its stdout, reaches the user.
        if hasattr(config, "workerinput") or not config.pluginmanager.has_plugin(
            "terminalreporter"
        ):
            print(text, file=sys.stderr, flush=True)
            return
        writer = config.get_terminal_writer()
        writer.write(f"\n{text}" if new_line and writer.width_of_current_line else text, flush=True)


class ItemHost(Host):
    """pytest's side of one test's launch: serves fixtures, streams output, lends the terminal."""

    def __init__(self, config: pytest.Config, fixture: Callable[[WantFixture], FixtureValue]):
        self._config = config
        self._fixture = fixture
        self._capture: Any = config.pluginmanager.getplugin("capturemanager")
        self._streams = config.getoption("capture", "no") in ("no", "tee-sys")
        self._partial: dict[tuple[int, Stream], str] = defaultdict(str)
        self._decoders: dict[tuple[int, Stream], codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._printed = False

    def fixture(self, wanted: WantFixture) -> FixtureValue:
        return self._fixture(wanted)

    def lend_terminal(self) -> Sequence[int] | None:
        if hasattr(self._config, "workerinput"):
            return None
        if self._capture:
            self._capture.suspend(in_=True)
        print(flush=True)
        return 0, 1

    def reclaim_terminal(self) -> None:
        if self._capture:
            self._capture.resume()

    def output(self, rank: int, stream: Stream, data: bytes) -> None:
        if self._streams and stream != "log":
            text = self._partial[rank, stream] + self._decoders[rank, stream].decode(data)
            *lines, self._partial[rank, stream] = text.split("\n")
            if len(self._partial[rank, stream]) > _LONGEST_LINE:
                lines.append(self._partial.pop((rank, stream)))
            self._print(rank, stream, lines)

    def finish(self) -> None:
        for (rank, stream), text in self._partial.items():
            self._print(rank, stream, [text] if text else [])

    def note(self, rank: int | None, note: Note) -> None:
        text = note.text if rank is None else f"[rank {rank}] {note.text}"
        if note.to_file:
            handler, _ = pytest_private.log_handlers(self._config)["file"]
            print(text, file=handler.stream, flush=True)
        else:
            write_line(self._config, text)

    def _print(self, rank: int, stream: Stream, lines: Sequence[str]) -> None:
        if not lines:
            return
        file = sys.stdout if stream == "stdout" else sys.stderr
        text = "".join(f"[rank {rank}] {line}\n" for line in lines)
        if not self._printed:
            text = f"\n{text}"  # pytest's progress line has no end yet
        print(encodable(text, file), end="", file=file)
        file.flush()
        self._printed = True
