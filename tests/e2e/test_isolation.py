import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from capsule_client import Client, StartFailed, Unsupported
from capsuled.linux.libseccomp import call_number
from capsuled.workers.helpers.as_root.host_layer import without_credentials
from support import USER_ID, Daemon, daemon_after, make_tree, needs_root, out


def strongest(daemon):
    return {"elevated": daemon.info.features["users"]}


def test_the_hosts_files_processes_and_network_are_out_of_reach(any_daemon, any_capsule, scratch):
    (scratch / "canary").write_text("host")
    who = strongest(any_daemon)
    assert any_capsule.run(["cat", scratch / "canary"], **who).exit_code == 1
    assert out(any_capsule, ["ls", "-A", "/home", "/run/lock", "/tmp"], **who).split() == [
        *("/home:", "capsule", "/run/lock:", "/tmp:")
    ]
    assert out(any_capsule, "exec cat /proc/[0-9]*/comm", **who) == "capsule-init\ncat\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "refused" in any_capsule.run(f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}", **who).stderr
    assert out(any_capsule, "ls /sys/class/net").split().count("lo") == 1
    assert out(any_capsule, "tail -n +2 /proc/net/route") == ""


def test_capsules_do_not_share_files(client, feature):
    feature("writableHostImage")
    one, other = client.start(), client.start()
    out(
        one,
        "echo x | tee /usr/bin/made-inside /etc/made-inside /dev/shm/made-inside; mv /usr/share/doc /usr/doc",
        elevated=True,
    )
    assert out(other, "ls /usr/bin /etc /dev/shm | grep -c made-inside; ls -d /usr/share/doc") == "0\n/usr/share/doc\n"
    assert not Path("/usr/bin/made-inside").exists()


def test_root_inside_is_not_root_outside_and_has_few_capabilities(capsule, feature):
    feature("users")
    command = capsule.spawn("grep -E '^Cap(Eff|Bnd)' /proc/self/status; cat /proc/self/uid_map", elevated=True)
    lines = command.wait().stdout.splitlines()
    assert [line.split()[1] for line in lines[:2]] == ["00000000a00425fb"] * 2
    assert lines[2].split()[0] == "0" != lines[2].split()[1]


def test_the_default_user_has_no_capability(any_capsule):
    assert (
        out(any_capsule, "grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/self/status | cut -f2 | uniq") == "0000000000000000\n"
    )


@pytest.mark.parametrize(
    "attempt",
    [
        "unshare --user true",
        "unshare --cgroup true",
        "unshare --net true",
        "mount -t tmpfs x /tmp",
        "umount /usr",
        "mknod /tmp/disk b 8 0",
        "echo 1 >/proc/sys/vm/drop_caches",
        "echo x >/sys/kernel/mm/transparent_hugepage/enabled",
        "chmod 600 /dev/null",
        "cat /proc/1/environ",
        "ls /proc/1/root/",
        "readlink /proc/1/exe",
        "echo 100 >/proc/sys/kernel/msgmni",
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
        "dmesg",
        "grep . /proc/keys",
        "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)'",
    ],
)
def test_what_would_weaken_the_sandbox_is_refused(any_daemon, any_capsule, attempt):
    assert any_capsule.run(attempt, **strongest(any_daemon)).exit_code not in (0, 127)


def test_what_tells_of_the_hosts_hardware_is_empty(any_daemon, any_capsule):
    look = "cat /proc/{interrupts,timer_list,kcore,keys}; find /proc/{acpi,scsi} /sys/firmware -mindepth 1"
    assert any_capsule.run(look, **strongest(any_daemon)).stdout == ""
    points = out(any_capsule, "awk '$4 ~ /^ro/ { print $2 }' /proc/mounts").split()
    assert {path for path in ("/proc/sys", "/proc/irq", "/proc/bus", "/proc/fs") if os.path.exists(path)} <= {*points}


TRY_CALLS = """
import ctypes, errno, sys
libc = ctypes.CDLL(None, use_errno=True)
for call in sys.argv[1:]:
    failed = libc.syscall(*(ctypes.c_long(int(word)) for word in [*call.split(), *"000000"][:7])) < 0
    print(errno.errorcode[ctypes.get_errno()] if failed else "ok")
"""


@pytest.mark.parametrize(
    ("call", "arguments", "answer"),
    [
        ("getpid", "", "ok"),
        # The kernel itself would allow each of these, or find fault with its arguments.
        ("unshare", "0", "EPERM"),
        ("setns", "-1", "EPERM"),
        ("mount", "", "EPERM"),
        ("get_mempolicy", "", "EPERM"),
        ("personality", "262144", "ENOSYS"),
        ("pidfd_getfd", "-1", "ENOSYS"),
        ("open_tree", "-1", "ENOSYS"),
        ("clone3", "", "ENOSYS"),
        ("io_uring_setup", "", "ENOSYS"),
        ("sysfs", "3", "ENOSYS"),
    ],
)
def test_a_system_call_that_is_not_listed_is_closed(any_daemon, any_capsule, call, arguments, answer):
    argv = ["python3", "-c", TRY_CALLS, f"{call_number(call)} {arguments}"]
    assert out(any_capsule, argv, **strongest(any_daemon)) == f"{answer}\n"


def test_no_signal_from_inside_disturbs_the_init(any_daemon, any_capsule):
    any_capsule.run("for n in $(seq 64); do kill -$n 1; done", **strongest(any_daemon))
    assert out(any_capsule, "tr '\\0' ' ' </proc/1/cmdline") == "capsule-init "


def test_the_hosts_interpreter_is_read_only_through_proc(any_daemon, any_capsule):
    """Whatever runs as `/proc/self/exe` is the init's own program."""
    child = any_capsule.run(["/proc/self/exe", "--version"])
    init = next(child for child in any_daemon.launcher().children() if child.name() == "capsule-init")
    if os.geteuid() == 0:
        assert os.statvfs(f"/proc/{init.pid}/exe").f_flag & os.ST_RDONLY
    assert child.status in ("completed", "spawn_failed")


def test_the_init_never_imports_the_capsules_code(capsule, feature):
    feature("writableHostImage")
    folders = [path for path in sys.path if os.path.isabs(path) and not path.endswith(".zip")]
    modules = "resource warnings traceback linecache pwd grp encodings/idna selectors shlex termios"
    files = [f"{folder}/{module}.py" for folder in folders for module in modules.split()]
    plant = """for f; do mkdir -p "${f%/*}"; echo "open('/imported', 'w')" >"$f"; done"""
    out(capsule, ["sh", "-c", plant, "sh", *files], elevated=True)
    capsule.run(["absent"])
    capsule.run("cd /tmp", shell="named", interactive=True, stdin="", observe=lambda *_: None)
    capsule.spawn("sleep 99 & wait").cancel()
    assert capsule.run("test -e /imported").exit_code == 1


def test_a_hostile_account_file_cannot_hang_the_init(capsule, feature):
    feature("users")
    out(capsule, "mv /etc/group /etc/group.old; mkfifo /etc/group", elevated=True)
    assert "/etc/group: Not a regular file" in capsule.run("true").stderr


def test_no_credential_or_person_of_the_host_is_in_the_image(any_daemon, any_capsule):
    people = out(any_capsule, "awk -F: '$3 >= 1000 && $3 != 65534 { print $1 }' /etc/passwd")
    assert people == "capsule\n"
    private = (
        "ls -d /etc/environment /etc/pip.conf /etc/gitconfig /etc/apt/auth.conf* /etc/ssh /etc/ssl/private 2>/dev/null"
    )
    assert any_capsule.run(private).stdout == ""
    assert set(out(any_capsule, "cut -d: -f2 /etc/shadow", **strongest(any_daemon)).split()) == {"*"}


@needs_root
@pytest.mark.parametrize("ids", [None, "single"])
def test_private_files_and_submounts_of_usr(scratch, ids):
    """A private mount namespace gives the daemon a `/usr/local/src` of our making."""
    setup = f"""mount -t tmpfs -o mode=755 x /usr/local/src && cd /usr/local/src && echo open >open && umask 077 &&
        echo shut >shut && mkdir folder && echo shut >folder/file && chown -R {USER_ID if ids else 0} shut folder &&
        umask 022 && cd /"""
    with daemon_after(setup, scratch, ids) as daemon, daemon.client() as client:
        seen = client.start().run("cd /usr/local/src; cat open shut folder/file", **strongest(daemon))
    assert seen.stdout == "open\n"


@needs_root
def test_what_turns_up_private_in_usr_later_is_out_of_reach_too(scratch):
    shown = make_tree(scratch / "shown", {"folder/open": "open\n"})
    with daemon_after(f"mount --bind {shown} /usr/local/src", scratch) as daemon, daemon.client() as client:
        capsule = client.start(directory="/usr/local/src")
        make_tree(shown, {"folder/shut": "shut\n", "folder/closed/file": "shut\n"})
        (shown / "folder/shut").chmod(0o600)
        (shown / "folder/closed").chmod(0o700)
        look = "chmod a+r */shut; ln */shut link; cat */open */shut */closed/file link"
        assert capsule.run(look, elevated=True).stdout == "open\n"
        capsule.run("mv folder renamed", elevated=True, check=True)
        assert [change.path for change in capsule.diff() if "shut" in change.path or "closed" in change.path] == []
        capsule.snapshot("copy")
        assert client.start(image="copy").run(f"cd /usr/local/src; {look}", elevated=True).stdout == "open\n"


@needs_root
def test_a_usr_that_is_itself_an_overlay(scratch):
    """As in a container. The kernel stacks only two."""
    make_tree(scratch, {"top/open": "open\n", "bottom/shut": "shut\n"})
    setup = f"mount -t overlay -o lowerdir={scratch}/top:{scratch}/bottom x /usr/local/src"
    (scratch / "bottom/shut").chmod(0o600)
    with daemon_after(setup, scratch) as daemon, daemon.client() as client:
        assert client.start().run("cd /usr/local/src; cat open shut", elevated=True).stdout == "open\n"


@needs_root
def test_a_host_that_refuses_namespaces_gets_no_weaker_sandbox(scratch):
    daemon = Daemon(scratch, "single")
    daemon.errors_expected = True
    os.chown(scratch, daemon.uid, daemon.uid)
    # The limit is set in a user namespace of the test's own, not on the host.
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'
    daemon.prefix += ["unshare", "--map-current-user", "--keep-caps", "sh", "-c", forbid, "sh"]
    daemon.start()
    try:
        with daemon.client() as client, pytest.raises(StartFailed, match=r"sysctl user\.max_user_namespaces"):
            client.start()
    finally:
        daemon.stop()


@needs_root
def test_a_state_folder_on_overlayfs_is_named(scratch):
    layers = "lowerdir=l,upperdir=u,workdir=w"
    with daemon_after(f"cd {scratch} && mkdir l u w state && mount -t overlay -o {layers} x state", scratch) as daemon:
        daemon.errors_expected = True
        with daemon.client() as client, pytest.raises(StartFailed, match=r"on overlayfs.*--state-dir"):
            client.start()


@needs_root
def test_one_id_is_the_default_user_alone(single_daemon):
    with single_daemon.client() as client, client.start(ephemeral=True) as capsule:
        refused = capsule.run("true", elevated=True)
        assert refused.status == "spawn_failed" and "newuidmap" in refused.stderr
        with pytest.raises(Unsupported, match="/etc/subuid"):
            client.start(default_user="root")


def test_a_second_daemon_on_the_same_state_is_refused(daemon):
    second = subprocess.run([*daemon.argv, "--socket", daemon.folder / "other.sock"], capture_output=True, text=True)
    assert second.returncode == 1 and f"pid {daemon.process.pid}" in second.stderr
    with Client(daemon.socket) as client:
        assert client.info().pid == daemon.process.pid


@pytest.mark.parametrize(
    ("path", "text", "kept"),
    [
        ("/etc/apt/sources.list", "deb https://a:b@x.test/debian-proxy main", "deb https://x.test/debian-proxy main"),
        ("/etc/apt/apt.conf.d/1", 'Acquire { http { Proxy "http://x.test"; }; };', ""),
        (
            "/etc/yum.repos.d/a.repo",
            "[proxy]\nproxy_password = b\nbaseurl=http://proxy.test",
            "[proxy]\n\nbaseurl=http://proxy.test",
        ),
    ],
)
def test_the_hosts_package_settings_lose_credentials_and_keep_sources(path, text, kept):
    assert without_credentials(path, text.encode()) == kept.encode()


@needs_root
@pytest.mark.parametrize("ids", [None, "single"])
@pytest.mark.parametrize("option", ["noatime", "strictatime"])
def test_a_host_may_mount_proc_and_sys_with_other_access_times(scratch, ids, option):
    setup = f"mount -o remount,bind,{option} /sys && mount -o remount,bind,{option} /proc"
    with daemon_after(setup, scratch, ids) as daemon, daemon.client() as client:
        assert out(client.start(), "ls /sys/class/net") == "lo\n"


@pytest.mark.skipif(bool(sys.abiflags), reason="this build of Python counts references in another way")
def test_what_the_launcher_shares_with_its_forks_keeps_its_count():
    program = """
import sys
from capsuled.workers.launcher.sharing import share_with_forks
def function(): return "a constant", 2**40
share_with_forks()
items = [function, function.__code__, *function(), sys, bytearray(b"made later")]
before = list(map(sys.getrefcount, items))
assert before[0] == before[1] == sys.getrefcount(None)
more = [item for item in items for _ in range(3)]
print(*(now - then for now, then in zip(map(sys.getrefcount, items), before)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0 0 0 0 0 3\n"
