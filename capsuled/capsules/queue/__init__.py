"""A capsule's queue: which entry runs when, and the storing of its result."""
