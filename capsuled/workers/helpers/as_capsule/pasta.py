"""Starting the `full` network: pasta behind a packet filter.

The helper loads the filter with the launcher's privileges. pasta runs as the capsule's root, which has no rights on the
host.
"""

import os
import select
import signal
import stat
import subprocess
from typing import NoReturn

from ....link.conventions import RESOLVER
from ....link.failures import Failure
from ....link.mount_messages import StartPasta
from ....linux import mounts, process
from ....linux.descriptors import memfd_create, pidfd_open, pidfd_send_signal
from ....linux.idmap import IdMap
from ...identity import Identities
from ...privilege import Privilege
from ...serving import Request
from .entering import join_cgroups

# pasta would make a connection to any address that a packet names, the host's loopback too.
FILTER = f"""
table inet capsuled {{
  chain output {{
    type filter hook output priority 0;
    oif lo accept
    ip daddr {RESOLVER} udp dport 53 accept
    icmpv6 type {{ nd-router-solicit, nd-neighbor-solicit, nd-neighbor-advert }} accept
    ip daddr {{ 0.0.0.0/8, 127.0.0.0/8, 169.254.0.0/16, 224.0.0.0/3 }} reject
    ip6 daddr {{ ::/96, ::ffff:0:0/96, fe80::/10, ff00::/8, fd00:ec2::/32 }} reject
  }}
}}
"""
TUN = "/dev/net/tun"
OPTIONS = "--foreground --quiet --stderr --config-net --no-map-gw --no-netns-quit -t none -u none -T none -U none"


def _filter(nft: str, namespace: int) -> None:
    """Load the packet filter into a network namespace."""
    done = subprocess.run(
        [nft, "-f", "-"], input=FILTER, text=True, capture_output=True,
        preexec_fn=lambda: process.setns(namespace, process.CLONE_NEWNET),
    )  # fmt: skip
    if done.returncode:
        raise Failure(f"cannot filter the capsule's packets: {done.stderr.strip()}", "unsupported")


def _show_own_tun() -> None:
    """Make a `/dev/net/tun` that anyone may open, in a new mount namespace, for a host where only root may."""
    device = os.stat(TUN).st_rdev
    mounts.unshare_mounts()
    mounts.mount("tmpfs", os.path.dirname(TUN), "tmpfs", options="mode=755")
    os.mknod(TUN, stat.S_IFCHR, device)
    os.chmod(TUN, 0o666)


def _supervise(init: int, pasta: int) -> NoReturn:
    """Wait for the init to exit, and then kill pasta. This process outlives the daemon, as the capsule does."""
    try:
        os.setsid()
        process.close_all_but(init, pasta)
        for fd in range(3):
            os.close(fd)
        select.select([init, pasta], [], [])
        pidfd_send_signal(pasta, signal.SIGKILL)
    finally:
        os._exit(0)


def start(request: Request[StartPasta, None], privilege: Privilege) -> None:
    """Filter a capsule's network and start pasta on it. Replies once pasta is ready."""
    init = request.fds[0]
    namespace = os.open(f"/proc/{request.fields['pid']}/ns/net", os.O_RDONLY)
    join_cgroups(request.fields["cgroups"])
    _filter(request.fields["programs"]["nft"], namespace)
    if not os.stat(TUN).st_mode & 0o002 and privilege.can_make_devices:
        _show_own_tun()
    ready, announce = os.pipe()
    os.fchmod(announce, 0o666)
    os.chdir("/")
    process.setns(init, process.CLONE_NEWUSER)
    Identities(IdMap(request.fields["ids"])).assume_root()
    argv = [request.fields["programs"]["pasta"], *OPTIONS.split(), "--dns-forward", RESOLVER, "--runas", "0"]
    argv += ["--netns-only", "--netns", f"/proc/self/fd/{namespace}", "--pid", f"/proc/self/fd/{announce}"]
    log = memfd_create("pasta")
    pasta = subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[namespace, announce], start_new_session=True
    )
    if os.fork() == 0:
        _supervise(init, pidfd_open(pasta.pid))
    os.close(announce)
    if not os.read(ready, 32):
        pasta.wait()
        raise Failure(f"pasta failed: {os.pread(log, 2000, 0).decode(errors='replace').strip()}", "unsupported")
    request.reply()
