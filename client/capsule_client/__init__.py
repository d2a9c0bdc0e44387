"""The client of capsuled.

Names load on first use, so that the CLI starts quickly and the sandbox's helpers can share `trees`.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._exports import *  # noqa: F403
else:

    def __getattr__(name):
        # `from . import module` asks here first.
        if name[:1].isupper() or name == "__all__":
            return getattr(importlib.import_module("._exports", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
