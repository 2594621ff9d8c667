"""Tells a stranded rank, which failed only because a peer went away, from one at fault."""

import re

# Both must match: the test's own network code can say "Connection reset" too.
_BACKEND = re.compile(r"gloo[/:]|Gloo |NCCL|nccl|c10d|TCPStore|Failed to recv")
_PEER_LEFT = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|Socket (unexpectedly )?closed"
    r"|remote process exited|ncclRemoteError|Connection was likely closed"
)


def says_peer_left(message: str) -> bool:
    return bool(_BACKEND.search(message) and _PEER_LEFT.search(message))
