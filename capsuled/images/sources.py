"""The package sources that a set of files names."""

import contextlib
import re

from ..link.layer_messages import READ_PACKAGE_LISTS
from ..network.allowlist import Destination, parse_authority
from ..sandbox.launcher import Helper

_URL = re.compile(r"\b(https?)://(?:[^/@\s]*@)?([^/\s\]\"']+|\[[^/\s]+)")
# A list of mirrors that is fetched can name any host.
_FETCHED_LIST = re.compile(r"^\s*(metalink|mirrorlist)\s*=\s*https?:|\bmirror(\+https?)?://")


def package_sources(texts: list[str]) -> list[str]:
    """List the hosts that these files name, as allowlist entries. One on HTTP may send us on to HTTPS."""
    found = set()
    for line in "\n".join(texts).splitlines():
        if _FETCHED_LIST.search(line.partition("#")[0]):
            found.add("*")
        for scheme, authority in _URL.findall(line.partition("#")[0]):
            with contextlib.suppress(ValueError):
                host, port = parse_authority(authority)
                ports = [port] if port else [443] if scheme == "https" else [80, 443]
                found |= {str(Destination(host, each)) for each in ports}
    return sorted(found)


async def read_package_sources(helper: Helper, layers: list[str]) -> list[str]:
    return package_sources((await helper.call(READ_PACKAGE_LISTS, {"layers": layers})).value)
