"""A helper's life: it runs the functions that the daemon names, until the daemon hangs up."""

import importlib
import os
import signal
import traceback
from typing import NoReturn

from ..link import Handler, Link
from ..linux.process import die_with_parent


def _find(name: str) -> Handler:
    module, _, function = name.partition(".")
    handler: Handler = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    return handler


def serve_helper(fd: int) -> NoReturn:
    try:
        die_with_parent()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        link = Link(fd)
        while request := link.receive():
            request.serve(_find(request["op"]))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
