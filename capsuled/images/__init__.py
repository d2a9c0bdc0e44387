"""Images: the built-in one, imports and snapshots, and the layers that they share."""
