"""A helper's life: it runs the functions that the daemon names, until the daemon hangs up."""

import importlib
import os
import signal
import sys
from typing import NoReturn

from ...linux.process import die_with_parent
from ..disks import enter_disk
from ..serving import Link, Request


def _handle(request: Request) -> None:
    for folder, size in request.fields.get("disks", ()):
        enter_disk(folder, size)
    module, _, function = request["op"].partition(".")
    module = "file_calls" if module == "files" else module
    getattr(importlib.import_module(f"{__package__}.{module}"), function)(request)


def serve_helper(fd: int) -> NoReturn:
    try:
        die_with_parent()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        link = Link(fd)
        while request := link.receive():
            request.serve(_handle)
    except BaseException:
        # Unlike `traceback`, this still prints once imports are forbidden.
        sys.__excepthook__(*sys.exc_info())
    finally:
        os._exit(0)
