"""Code for the launcher and its forks. It imports none of the daemon's libraries."""
