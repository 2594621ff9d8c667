"""Keeps a MASTER_PORT from other runs until the ranks want it."""

from __future__ import annotations

import socket


def reserve(address: str) -> socket.socket:
    """Bound but not listening: nobody else is given it, and a TCPStore can still take it."""
    holder = socket.socket()
    holder.bind((address, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder
