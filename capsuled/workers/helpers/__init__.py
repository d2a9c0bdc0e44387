"""Forks of the launcher, with its privileges, for work that needs other rights or may block."""
