"""The entries of a queue that change the capsule. `table.py` lists them."""
