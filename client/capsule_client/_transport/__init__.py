"""How the client reaches the daemon: connections, retries and streams. Nothing here is public."""
