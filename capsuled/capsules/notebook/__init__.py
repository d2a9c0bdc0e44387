"""A Python interpreter in a capsule, which keeps its state from one piece of code to the next."""
