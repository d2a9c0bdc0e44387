"""Forks of the launcher, for work that needs other rights or may block.

Each starts with the launcher's privileges. The subpackages are sorted by whose rights the work is then done with.
"""
