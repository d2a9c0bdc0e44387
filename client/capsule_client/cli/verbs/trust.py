"""`capsule trust`: accept what this project's `capsule.toml` asks for."""

import os

from ..._exit_status import OWN_FAILURE
from ...blocking import Client
from ..output import complain
from ..parser import Arguments, Verb
from ..project.locating import find_project
from ..project.settings_file import SettingsFile


def _agrees() -> bool:
    try:
        return input("Trust it? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _trust(_client: Client, _arguments: Arguments) -> int:
    file = SettingsFile(find_project())
    file.show()
    if os.isatty(0) and not _agrees():
        complain("not trusted")
        return OWN_FAILURE
    file.trust()
    print("Trusted, until it changes.")
    return 0


VERB = Verb(lambda parser: None, _trust, ["trust"])
