"""One module for each family of methods."""

from . import audit, capsules, commands, daemon, files, images, network, storage

__all__ = ["audit", "capsules", "commands", "daemon", "files", "images", "network", "storage"]
