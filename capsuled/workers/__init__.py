"""The processes that work for the daemon: the launcher, and the inits and helpers that it forks."""
