"""What a project's capsule gets of the user's surroundings: variables, tools and git's settings."""

import contextlib
import os

import msgspec

from ...wire.settings import Mount

CERTIFICATE_VARIABLES = """
    SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO CARGO_HTTP_CAINFO
""".split()
# An allowlist: none of these holds a credential, or names a cache of the host's.
TOOL_VARIABLES = """
    PATH TERMINFO VIRTUAL_ENV PYENV_ROOT PYENV_VERSION UV_PYTHON UV_PYTHON_INSTALL_DIR NVM_DIR NVM_BIN NVM_INC
    VOLTA_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN GOROOT GOTOOLCHAIN JAVA_HOME CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_EXE
    CONDA_PYTHON_EXE CONDA_SHLVL MAMBA_EXE MAMBA_ROOT_PREFIX RBENV_ROOT RBENV_VERSION ASDF_DIR ASDF_DATA_DIR
""".split()
PERSONAL_VARIABLES = """
    TERM COLORTERM TERM_PROGRAM NO_COLOR LANG LANGUAGE LC_ALL LC_CTYPE LC_COLLATE LC_MESSAGES LC_NUMERIC LC_TIME TZ
    SHELL EDITOR VISUAL PAGER GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL
""".split()


def variables(names: list[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def changed_at(path: str) -> int:
    """Return when an entry last changed, or 0 if there is none."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


class Surroundings(msgspec.Struct):
    # What it was worked out from: some variables, and when some paths had last changed.
    environment: dict[str, str]
    watched: dict[str, int]
    tools: list[Mount]
    git: Mount | None
    git_config: str
    # The patterns of the user's own ignore file.
    ignore: list[str]

    def is_current(self, environment: dict[str, str]) -> bool:
        return self.environment == environment and all(changed_at(path) == at for path, at in self.watched.items())


def save(path: str, value: object) -> None:
    """Replace a file of the project's state."""
    with open(f"{path}.{os.getpid()}", "wb") as file:
        file.write(msgspec.json.encode(value))
    os.rename(file.name, path)


def load[T](path: str, kind: type[T]) -> T | None:
    """Read a file of the project's state, if it is there and whole."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=kind)
    return None
