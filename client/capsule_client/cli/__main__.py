"""The entry point. Importing takes most of a short command's time, so it is done with care."""

import gc
import signal


def main() -> None:
    gc.disable()
    # Until there is something to cancel, Ctrl-C may simply end us.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from .main import main

    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    main()
