"""The entries of a queue that change the capsule, one module for each kind."""
