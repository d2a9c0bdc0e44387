"""Whom the gateway trusts, and how a capsule's programs come to trust the gateway."""

import contextlib
import functools
import os
import re
import ssl
from pathlib import Path

from ..base.config import StartupError
from ..link import init_messages
from ..link.conventions import PROVIDED, TRUST_VARIABLES
from ..sandbox.sandbox import Sandbox

SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
BUNDLE = "trust.pem"
JAVA_STORE = "trust.p12"
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def _certificates_in(path: str) -> list[str]:
    return _CERTIFICATE.findall(Path(path).read_text("latin-1"))


def _read_company_file(path: str) -> list[str]:
    try:
        found = _certificates_in(path)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="\n".join(found))
    except ssl.SSLError, ValueError, TypeError:
        raise StartupError(f"`proxy.caFile`: {path} does not hold certificates in PEM") from None
    except OSError as error:
        raise StartupError(f"`proxy.caFile`: cannot read {path}: {error.strerror}") from None
    return found


class Trust:
    """The daemon's trust store, and an authority for each user, whose key never leaves the daemon."""

    def __init__(self, folder: str, company_file: str | None) -> None:
        self._folder = Path(folder)
        self._company = _read_company_file(company_file) if company_file else []
        self.identity = functools.lru_cache(1024)(self._make_identity)
        self._files = functools.cache(self._make_files)

    @property
    def has_company(self) -> bool:
        """Whether the config names a further authority, which every capsule with a network is to trust."""
        return bool(self._company)

    @functools.cached_property
    def trusted(self) -> str:
        """The certificates of the system, of `SSL_CERT_FILE` and of the config, in PEM."""
        found = []
        for path in filter(None, (*SYSTEM_BUNDLES, os.environ.get("SSL_CERT_FILE"))):
            with contextlib.suppress(OSError):
                found += _certificates_in(path)
        return "\n".join(dict.fromkeys(found + self._company))

    def export(self, path: str) -> None:
        """Write the trust store to a file that `SSL_CERT_FILE` then names, for skopeo."""
        Path(path).write_text(f"{self.trusted}\n")
        os.environ["SSL_CERT_FILE"] = path

    def _authority(self, owner: int) -> str:
        """Return a user's authority. It is stored, since live capsules trust it across a restart."""
        from .certificates import make_authority

        path = self._folder / f"{owner}.pem"
        if not path.exists():
            self._folder.mkdir(0o700, exist_ok=True)
            with open(beside := self._folder / "new", "w") as file:
                file.write(make_authority())
                file.flush()
                os.fsync(file)
            beside.rename(path)
        return path.read_text()

    def _make_identity(self, owner: int, host: str) -> str:
        from .certificates import make_identity

        return make_identity(self._authority(owner), host)

    def _make_files(self, owner: int) -> dict[str, bytes]:
        from .certificates import make_java_store

        certificates = _CERTIFICATE.findall(self._authority(owner) + self.trusted)
        return {BUNDLE: "\n".join([*certificates, ""]).encode(), JAVA_STORE: make_java_store(certificates)}

    async def provide(self, sandbox: Sandbox, owner: int) -> None:
        """Give a capsule the trust store with its user's authority added, and the variables that name it."""
        for name, content in self._files(owner).items():
            await sandbox.channel.call(init_messages.PROVIDE_FILE, {"name": name}, content)
        variables = dict.fromkeys(TRUST_VARIABLES, f"{PROVIDED}/{BUNDLE}")
        variables["JAVA_TOOL_OPTIONS"] = f"-Djavax.net.ssl.trustStore={PROVIDED}/{JAVA_STORE}"
        await sandbox.channel.call(init_messages.SET_NETWORK_VARIABLES, {"variables": variables})
