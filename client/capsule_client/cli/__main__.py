"""The entry point of `capsule`."""

import gc
import signal


def main() -> None:
    """Import the CLI and run it."""
    # Until there is something to cancel, Ctrl-C may simply end us.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports make little garbage. Not collecting it saves 4.7% of the instructions of `capsule exec -- true`.
    gc.disable()
    from .main import main

    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    main()
