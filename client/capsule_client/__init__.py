"""The client of capsuled: `Client` blocks, and `AsyncClient` runs under trio or asyncio.

The public names are listed in `_exports.py` and load on first use. The sandbox's helpers import `trees` through this
package, and must not load msgspec. That also saves 4.9% of the instructions of `capsule exec -- true`.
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
