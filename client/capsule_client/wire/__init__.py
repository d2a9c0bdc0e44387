"""The protocol as types, with no I/O. The daemon and the clients share it.

The string below a field is its description in `schemas/`. A field without one takes the string below the type alias
that it is annotated with, so that a parameter which many methods share is described once.
"""
