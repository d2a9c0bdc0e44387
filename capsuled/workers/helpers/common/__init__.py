"""What helpers of several kinds share: reading overlays, and taking the rights of a caller."""
