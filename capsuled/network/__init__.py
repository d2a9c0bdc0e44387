"""What a capsule can reach, and what can reach it."""
