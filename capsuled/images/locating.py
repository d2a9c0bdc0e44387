"""From the `source` of an import to the request that opens it."""

import contextlib
import os
import pwd
import re
import shutil

from capsule_client.wire.errors import InvalidParams, Unsupported
from capsule_client.wire.images import LOCAL_KINDS, LOGIN_VARIABLES, ImportImage

from ..base.caller import Caller
from ..link.helper_messages import CallerIds
from ..link.layer_messages import OpenSource

SKOPEO_REMEDY = "install the system package skopeo"
LOOPBACK_REGISTRY = re.compile(r"docker://(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?/")
PASSED_TO_SKOPEO = re.compile(r"PATH|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)")


def _skopeo_command(caller: Caller, call: ImportImage) -> tuple[list[str], dict[str, str]]:
    """Build the arguments, all but the destination, and the environment with which skopeo pulls an image."""
    if (skopeo := shutil.which("skopeo")) is None:
        raise Unsupported(f"`docker://` needs skopeo; {SKOPEO_REMEDY}")
    argv = [skopeo, "copy", "--quiet", "--remove-signatures", "--retry-times=2"]
    argv += [f"--src-authfile={call.auth_file}"] if call.auth_file else []
    # As Docker does, for a registry on this host.
    argv += ["--src-tls-verify=false"] if LOOPBACK_REGISTRY.match(call.source) else []
    environment = {name: value for name, value in os.environ.items() if PASSED_TO_SKOPEO.fullmatch(name)}
    if caller.uid not in (0, os.geteuid()):
        # A proxy's address may hold the operator's password, and the caller can read skopeo's environment.
        environment = {name: value for name, value in environment.items() if "@" not in value}
    environment["HOME"] = "/nonexistent"
    with contextlib.suppress(KeyError):
        environment["HOME"] = pwd.getpwuid(caller.uid).pw_dir
    environment |= {name: value for name, value in call.login_variables.items() if name in LOGIN_VARIABLES}
    # skopeo refuses a tag beside a digest, where Docker goes by the digest.
    source = re.sub(r":[^:/@]+(?=@)", "", call.source)
    return [*argv, source], environment


def locate(caller: Caller, rights: CallerIds, call: ImportImage, scratch: str, floor: int) -> OpenSource:
    """Build the request that opens an import's source. A registry's image is downloaded to `scratch`."""
    request: OpenSource = {"caller": rights, "kind": "docker", "reference": "", "scratch": scratch, "floor": floor}
    if call.source.startswith("docker://"):
        request["argv"], request["environment"] = _skopeo_command(caller, call)
        return request
    kind, _, rest = call.source.partition(":")
    if kind in LOCAL_KINDS:
        request["kind"] = kind
        request["path"], _, request["reference"] = rest.partition(":")
    else:
        request["kind"] = "root"
        request["path"] = call.source
    if not request["path"].startswith("/"):
        message = f"`source` must be an absolute path or start with docker://, and {call.source!r} does not"
        raise InvalidParams(message, field="source")
    return request
