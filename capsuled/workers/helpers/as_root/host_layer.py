"""Generating the layer of the `host` image: all of a system but its programs, with none of the host's secrets.

Runs in a helper, with the launcher's privileges, and copies only what everyone on the host may read.
"""

import glob
import os
import re
import stat
from collections.abc import Iterator, Sequence

from ....link.conventions import HOST_UID, HOST_USER, TRUST_VARIABLES
from ....link.layer_messages import BuildHostLayer
from ....link.layer_names import layer_name
from ....link.state_paths import layer_folder
from ....linux.account_files import number
from ....linux.idmap import NOBODY, IdMap
from ...accounts import read_rows
from ...serving import Request
from ..common.stacks import is_public
from .generated import BASE_FILES, BASE_FOLDERS, Plan, write_plan

# An allowlist: nothing here is a place where credentials are kept.
COPIED = """
    /etc/ImageMagick-* /etc/R /etc/X11 /etc/adduser.conf /etc/alpine-release /etc/alternatives
    /etc/apk/arch /etc/apk/keys /etc/apk/repositories /etc/apk/world
    /etc/apt/apt.conf.d /etc/apt/keyrings /etc/apt/mirrors /etc/apt/apt-mirrors.txt
    /etc/apt/preferences* /etc/apt/sources.list* /etc/apt/trusted.gpg*
    /etc/authselect /etc/bash.bashrc /etc/bashrc /etc/bash_completion* /etc/bindresvport.blacklist
    /etc/ca-certificates /etc/ca-certificates.conf /etc/chromium /etc/chromium.d /etc/crypto-policies
    /etc/debconf.conf /etc/debian_version /etc/default/locale /etc/default/useradd /etc/deluser.conf
    /etc/dnf/dnf.conf /etc/dnf/protected.d /etc/dpkg /etc/emacs /etc/ethertypes /etc/fonts /etc/gai.conf /etc/gdb
    /etc/ghostscript /etc/glvnd /etc/gnutls /etc/groff /etc/gss /etc/gtk-* /etc/host.conf /etc/inputrc /etc/iproute2
    /etc/issue /etc/java /etc/java-* /etc/ld-musl-* /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d
    /etc/libaudit.conf
    /etc/locale.alias /etc/locale.gen /etc/localtime /etc/login.defs /etc/lsb-release /etc/magic /etc/magic.mime
    /etc/mailcap /etc/manpath.config /etc/maven/logging /etc/maven/m2.conf /etc/mime.types /etc/mke2fs.conf /etc/mono
    /etc/nanorc /etc/netconfig /etc/networks /etc/os-release /etc/pam.conf /etc/pam.d /etc/papersize /etc/perl
    /etc/pki/ca-trust /etc/pki/java /etc/pki/rpm-gpg /etc/pki/tls/cert.pem /etc/pki/tls/certs /etc/pki/tls/openssl.cnf
    /etc/postgresql-common/createcluster.conf /etc/profile /etc/protocols /etc/python3* /etc/redhat-release /etc/rpc
    /etc/security /etc/services /etc/sgml /etc/shells /etc/skel/.bash* /etc/skel/.profile /etc/ssl/cert.pem
    /etc/ssl/certs /etc/ssl/openssl.cnf /etc/system-release /etc/terminfo /etc/texmf /etc/timezone /etc/ucf.conf
    /etc/vim /etc/xattr.conf /etc/xml /etc/yum.repos.d /etc/zsh
    /var/lib/apt/extended_states /var/lib/dpkg /var/lib/pam /var/lib/rpm /var/lib/sgml-base /var/lib/shells.state
    /var/lib/texmf /var/lib/ucf/hashfile /var/lib/ucf/registry /var/lib/xml-core
""".split()
PACKAGE_SETTINGS = tuple(
    """
    /etc/apk/ /etc/apt/apt.conf.d/ /etc/apt/apt-mirrors.txt /etc/apt/mirrors/ /etc/apt/sources.list /etc/dnf/
    /etc/yum.repos.d/
    """.split()
)
APT_SETTINGS = re.compile(rb"^.*(proxy|password|username).*$", re.IGNORECASE | re.MULTILINE)
DNF_SETTINGS = re.compile(rb"^[ \t]*(proxy\w*|password|username)[ \t]*=.*$", re.IGNORECASE | re.MULTILINE)
URL_CREDENTIALS = re.compile(rb"(?<=://)[^/@\s]+@")
FOLDERS = """
    /etc/profile.d /etc/sudoers.d /home /media /mnt
    /opt /run /run/lock /srv /var/backups /var/cache/apt/archives/partial
    /var/cache/debconf /var/lib/apt/lists/partial /var/lib/misc /var/local /var/log/apt /var/mail /var/opt /var/spool
""".split()
LINKS = {"/var/run": "/run", "/var/lock": "/run/lock", "/etc/mtab": "/proc/self/mounts"}
FILES = {
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n",
    "/etc/machine-id": "",
}
SUDOERS = f"""Defaults env_reset
Defaults secure_path="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
Defaults env_keep += "{" ".join(TRUST_VARIABLES)}"
root ALL=(ALL:ALL) ALL
@includedir /etc/sudoers.d
"""


def _walk(path: str, found: os.stat_result) -> Iterator[tuple[str, os.stat_result]]:
    """Yield a path and all beneath it, without entering a folder that is private."""
    pending = [(path, found)]
    while pending:
        path, found = pending.pop()
        yield path, found
        if stat.S_ISDIR(found.st_mode) and is_public(found.st_mode):
            with os.scandir(path) as entries:
                for entry in entries:
                    try:
                        pending.append((entry.path, entry.stat(follow_symlinks=False)))
                    except FileNotFoundError:
                        continue


def without_credentials(path: str, text: bytes) -> bytes:
    """Remove passwords and proxy settings from a package manager's file.

    The host's proxy goes since the daemon dials for a capsule. A source stays, even if its address holds one of those
    words.
    """
    settings = APT_SETTINGS if path.startswith("/etc/apt/apt.conf.d/") else DNF_SETTINGS
    return URL_CREDENTIALS.sub(b"", settings.sub(b"", text))


def _add_copies(plan: Plan) -> None:
    """Plan a copy of each public file of the host's that `COPIED` lists."""
    for top in sorted(path for pattern in COPIED for path in glob.glob(pattern)):
        for path, found in _walk(top, os.lstat(top)):
            if not is_public(found.st_mode):
                continue
            if stat.S_ISDIR(found.st_mode):
                plan.folder(path)
            elif stat.S_ISLNK(found.st_mode):
                plan.link(path, os.readlink(path))
            elif path.startswith(PACKAGE_SETTINGS):
                with open(path, "rb") as file:
                    plan.file(path, without_credentials(path, file.read()))
            else:
                plan.copy(path, found)


def _system_rows(path: str, columns: int) -> list[list[str]]:
    """Read the system accounts of an account file, to which packages refer. People's accounts are left out."""
    rows = [row for row in read_rows(path) if len(row) == columns and row[0] != HOST_USER]
    return [row for row in rows if (id := number(row[2])) is not None and (id < HOST_UID or id == NOBODY)]


def _add_accounts(plan: Plan) -> None:
    """Plan the account files, with the host's system accounts and the capsule's default user."""
    users = [[row[0], "x", *row[2:4], row[0], *row[5:]] for row in _system_rows("/etc/passwd", 7)]
    groups = [[row[0], "x", row[2], ""] for row in _system_rows("/etc/group", 4)]
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    users.append([HOST_USER, "x", str(HOST_UID), str(HOST_UID), "", f"/home/{HOST_USER}", shell])
    groups.append([HOST_USER, "x", str(HOST_UID), ""])
    shadow = [[row[0], "*", "", "", "", "", "", "", ""] for row in users]
    gshadow = [[row[0], "*", "", ""] for row in groups]
    tables = {
        "passwd": (users, 0o644),
        "group": (groups, 0o644),
        "shadow": (shadow, 0o600),
        "gshadow": (gshadow, 0o600),
    }
    for name, (rows, mode) in tables.items():
        plan.file(f"/etc/{name}", os.fsencode("".join(":".join(row) + "\n" for row in rows)), mode)
    plan.file("/etc/sudoers", SUDOERS.encode(), 0o440)
    plan.folder(f"/home/{HOST_USER}", 0o755, HOST_UID)
    plan.folder("/root", 0o700)


def _plan_root(system_folders: list[str], candidates: Sequence[str]) -> Plan:
    """Plan the part of the layer that becomes `/`."""
    plan = Plan()
    _add_copies(plan)
    _add_accounts(plan)
    for path in [*BASE_FOLDERS, *FOLDERS, *system_folders]:
        plan.folder(path)
    for path in ("/tmp", "/var/tmp", "/run/lock"):
        plan.folder(path, 0o1777)
    for path, target in (LINKS | {path: os.readlink(path) for path in candidates if os.path.islink(path)}).items():
        plan.link(path, target)
    for path, text in (BASE_FILES | FILES).items():
        plan.file(path, text.encode())
    return plan


def _plan_whiteouts(target: str, hidden: list[str]) -> Plan:
    """Plan the part of the layer that hides the private paths of one system folder."""
    plan = Plan()
    for path in hidden:
        if path.startswith(f"{target}/"):
            plan.whiteout(path.removeprefix(target), like=target)
    return plan


def build(request: Request[BuildHostLayer, str]) -> None:
    """Make the layer, unless one with the same content exists, and reply with its name."""
    folders = request.fields["folders"]
    hidden = sorted(path for top in folders for path, found in _walk(top, os.stat(top)) if not is_public(found.st_mode))
    plans = {name: _plan_whiteouts(target, hidden) for name, target in request.fields["parts"].items()}
    plans["root"] = _plan_root(folders, request.fields["candidates"])
    # Without root only the caller's own rights reach further than everyone's.
    covered = os.fsencode("\0".join(path for path in hidden if os.access(path, os.R_OK)))
    # The layer is not synced, so one from before a power cut may be torn: each boot makes its own.
    name = layer_name(
        [
            request.fields["boot"],
            request.fields["ids"],
            covered,
            [(part, sorted(plan.items.items())) for part, plan in plans.items()],
        ]
    )
    if not os.path.isdir(layer_folder(name)):
        scratch = request.fields["scratch"]
        os.mkdir(scratch)
        for part, plan in plans.items():
            write_plan(plan, f"{scratch}/{part}", IdMap(request.fields["ids"]))
        with open(f"{scratch}/hidden", "wb") as file:
            file.write(covered)
        os.rename(scratch, layer_folder(name))
    request.reply(name)
