"""The wire contract as types and framing, with no I/O. The daemon and the clients share it."""
