"""What is made of a capsule's changes: a diff, an apply, a snapshot or forks."""
