"""What callers keep between capsules: volumes and secrets."""
