"""Copying files and folders as one stream.

The daemon's helpers share this code, so it uses only the standard library.
"""
