"""A capsule's files: reaching them, and mounting into them."""
