"""The `capsule` program."""
