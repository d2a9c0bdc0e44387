"""The tasks that keep capsules from using up the disk or the memory."""
