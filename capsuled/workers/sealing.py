"""Making imports impossible in a process that is about to enter a capsule, where one would run the capsule's code."""

import resource  # noqa: F401 - os.wait4 imports it on first use
import sys
import warnings  # noqa: F401 - the interpreter imports it to show a warning


def forbid_imports() -> None:
    sys.meta_path.clear()
    sys.path.clear()
