"""This host's architecture, as images name it."""

import os

_NAMES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386", "loongarch64": "loong64"}
ARCHITECTURE = _NAMES.get(os.uname().machine, os.uname().machine)
