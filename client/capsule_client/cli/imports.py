"""Importing only what a verb uses, which saves a fifth of `capsule exec`. Python 3.14 cannot."""

import sys


def postpone_imports(is_wanted: bool) -> None:
    """From now on, have each import wait until its name is used, or no longer."""
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports("all" if is_wanted else "normal")
