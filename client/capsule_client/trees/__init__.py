"""Copying files and folders as one stream. The daemon's file helper shares this, so it uses no library."""
