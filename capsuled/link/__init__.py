"""The messages between the daemon and its workers. It uses only the standard library."""
