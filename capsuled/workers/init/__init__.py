"""PID 1 of a capsule: its root, with a few more capabilities than commands get. It outlives the daemon."""
