"""Code for the launcher and its forks. It imports the standard library alone."""
