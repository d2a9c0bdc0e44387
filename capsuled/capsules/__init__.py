"""Capsules: their lives, their queues and the operations on them."""
