"""What every part of the daemon uses: the caller, the config, quotas and tasks."""
