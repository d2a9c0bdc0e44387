"""Work on files of the host, which a helper reads and writes with the rights of the caller who named them."""
