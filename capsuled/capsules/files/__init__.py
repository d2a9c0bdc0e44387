"""A capsule's files: reaching them, mounting into them, reviewing and copying them."""
