"""Work that a helper does with the rights of the launcher, which is root on the host or in its user namespace."""
