"""The entry point of `capsule`."""

import gc
import signal

from .imports import postpone_imports


def main() -> None:
    """Import the CLI and run it."""
    # Until there is something to cancel, Ctrl-C may simply end us.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports make many objects and little garbage. Collecting less often saves 4.7% of `capsule exec -- true`.
    gc.set_threshold(100_000)
    postpone_imports(True)
    from .main import main

    main()


if __name__ == "__main__":
    main()
