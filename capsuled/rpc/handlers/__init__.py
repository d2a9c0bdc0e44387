"""One module for each family of methods. Importing a module registers its handlers."""

from . import audit, capsules, changes, checkpoints, commands, daemon, events, files, images, network, storage  # noqa: F401
