"""Work for which a helper gives up the rights of the launcher for good, and takes those of a capsule."""
