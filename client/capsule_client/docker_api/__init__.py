"""Docker's Engine API, served by a client of the daemon. A container is a capsule with a main process."""
