"""What the ranks printed, with a cap on how much of it is kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .._core.messages import PHASES, Output, Phase, Stream

KEPT = 64 * 1024  # bytes at each end, for each rank, stream and phase


def encodable(text: str, file: object) -> str:
    """Returns `text`, with escapes for the characters that `file` could not print."""
    encoding = getattr(file, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Capped:
    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._cut = 0

    def add(self, data: bytes, kept: int) -> None:
        room = max(kept - len(self._head), 0)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - kept) > 0:
            self._cut += excess
            del self._tail[:excess]

    def __str__(self) -> str:
        cut = f"\n[... {self._cut:,} bytes of output cut ...]\n".encode() if self._cut else b""
        return (self._head + cut + self._tail).decode(errors="replace")


class Captured:
    """The output of all ranks, by rank, stream and phase."""

    def __init__(self, kept: int = KEPT) -> None:
        self._kept = kept
        self._parts: dict[tuple[int, Stream, Phase], _Capped] = defaultdict(_Capped)

    def add(self, rank: int, output: Output) -> None:
        self._parts[rank, output.stream, output.phase].add(output.data, self._kept)

    def text(self, rank: int, stream: Stream, phases: Iterable[Phase] = PHASES) -> str:
        return "".join(str(self._parts.get((rank, stream, phase), "")) for phase in phases)

    def ends(self, ranks: Iterable[int], length: int = 2000) -> list[str]:
        """The last of each rank's output, under headings."""
        streams: tuple[Stream, ...] = ("stdout", "stderr")
        ends = []
        for rank in ranks:
            for stream in streams:
                text = self.text(rank, stream).rstrip()
                if len(text) > length:
                    text = f"[...]{text[-length:]}"
                if text:
                    ends.append(f"{stream} of rank {rank}:\n{text}")
        return ends
