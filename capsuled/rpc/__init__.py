"""JSON-RPC on the Unix socket. Handlers are thin."""
