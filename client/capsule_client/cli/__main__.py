"""The entry point. Importing takes most of a short command's time, so it is done with care."""

import gc
import signal
import sys


def main() -> None:
    gc.disable()
    # Until there is something to cancel, Ctrl-C may simply end us.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # msgspec would import this, and `inspect` with it, though on our Pythons it needs neither.
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    try:
        from .main import main
    finally:
        del sys.modules["typing_extensions"]
    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    main()
