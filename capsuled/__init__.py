"""The daemon. The launcher imports this package too, so it must import nothing."""
