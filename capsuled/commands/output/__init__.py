"""A command's output, from its pipes to its files."""
