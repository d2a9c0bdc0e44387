"""Pseudo-terminals for commands. They are made inside the capsule, so that no command gets hold of the caller's."""

import fcntl
import os
import struct
import termios

from ..accounts import Account

TIOCGPTN = 0x80045430
TIOCSPTLCK = 0x40045431
IUTF8 = 0x4000
INPUT_FLAGS = 0
LOCAL_FLAGS = 3
CONTROL_CHARACTERS = 6


class Terminal:
    """One pseudo-terminal. The init holds its master side, and the command opens `path`."""

    def __init__(self, owner: Account, rows: int, columns: int) -> None:
        self.master = os.open("/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
        fcntl.ioctl(self.master, TIOCSPTLCK, struct.pack("i", 0))
        (number,) = struct.unpack("I", fcntl.ioctl(self.master, TIOCGPTN, bytes(4)))
        self.path = f"/dev/pts/{number}"
        os.chown(self.path, owner.uid, -1)
        settings = termios.tcgetattr(self.master)
        settings[INPUT_FLAGS] |= IUTF8
        termios.tcsetattr(self.master, termios.TCSANOW, settings)
        self.resize(rows, columns)
        # While no process has this side open the master reads as ended, though `/dev/tty` may yet open it.
        self._slave = os.open(self.path, os.O_RDWR | os.O_NOCTTY)

    def resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def end_of_file(self, last: bytes) -> bytes:
        """Return the bytes that make the reader see the end of its input, given the last byte written.

        After an unfinished line it takes two end-of-file characters, since the first only passes that line on.
        """
        settings = termios.tcgetattr(self.master)
        unfinished = settings[LOCAL_FLAGS] & termios.ICANON and last not in b"\r\n"
        character: bytes = settings[CONTROL_CHARACTERS][termios.VEOF]
        return character * (2 if unfinished else 1)

    def close(self) -> None:
        os.close(self._slave)
        os.close(self.master)
