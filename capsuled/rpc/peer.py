"""Who is at the other end of a connection."""

import array
import ctypes
import socket
import struct
from pathlib import Path

import psutil

from capsule_client.wire.errors import Denied

from ..base.caller import Caller
from ..link.conventions import INIT_NAME
from ..linux.libc import check, libc
from ..sandbox.ids import Ids

SO_PEERGROUPS = 59


def _groups(connection: socket.socket) -> list[int]:
    """List the peer's groups, through the C library: Python's `getsockopt` has room for only 256."""
    size = ctypes.c_uint(0)
    libc.getsockopt(connection.fileno(), socket.SOL_SOCKET, SO_PEERGROUPS, None, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    check(libc.getsockopt(connection.fileno(), socket.SOL_SOCKET, SO_PEERGROUPS, buffer, ctypes.byref(size)))
    return array.array("I", buffer.raw).tolist()


def identify(connection: socket.socket) -> Caller:
    pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return Caller(uid, gid, pid, _groups(connection))


def _is_in_a_capsule(pid: int) -> bool:
    """Say whether a process descends from a capsule's init, of this daemon or another."""
    depth = len(Path(f"/proc/{pid}/status").read_bytes().rpartition(b"\nNSpid:")[2].partition(b"\n")[0].split())
    process: psutil.Process | None = psutil.Process(pid) if depth > 1 else None
    while process and process.pid > 1:
        if process.name() == INIT_NAME:
            return True
        parent = process.parent()
        if parent is None and process.ppid():
            raise psutil.NoSuchProcess(process.ppid())
        process = parent
    return False


def refusal(caller: Caller, ids: Ids) -> Denied | None:
    """Return the error for a caller who may not use the daemon at all."""
    if not ids.serves(caller.uid):
        return Denied("a rootless daemon serves only its own user; start one of your own or use the system service")
    try:
        # A peer in an outer PID namespace has pid 0 here, and is in no capsule of ours.
        inside = ids.belongs_to_capsules(caller.uid) or (caller.pid != 0 and _is_in_a_capsule(caller.pid))
    except OSError, psutil.Error:
        return Denied("the process that connected has exited, so it cannot be told from one inside a capsule")
    return Denied("a process inside a capsule may not use the daemon") if inside else None
