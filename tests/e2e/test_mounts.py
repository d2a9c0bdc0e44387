import os
import shutil

import pytest

from capsule_client import Conflict, Denied, InvalidParams, Mount, NotFound, OperationFailed, SecretMount
from support import USER_ID, make_tree, needs_root, out


@pytest.fixture
def folder(scratch):
    return make_tree(scratch / "folder", {"file": "host\n", "sub/inner": "inner\n"}, USER_ID)


def test_each_mode_in_a_capsule_that_is_running(any_capsule, folder):
    capsule = any_capsule
    watcher = capsule.spawn("read; cat /mnt/ro/file", input=True)
    entry = capsule.mount(Mount("ro", host_path=folder))
    assert (entry.command, entry.arguments) == ("ro", [f"hostPath={folder}"])
    watcher.write("\n")
    assert watcher.wait().stdout == "host\n"
    assert "Read-only" in capsule.run("touch /mnt/ro/x").stderr
    capsule.mount(Mount("copy", host_path=folder, mode="overlay", target="deep/copy"))
    assert out(capsule, "cd deep; touch beside; echo more >>copy/file; rm -r copy/sub; ls copy") == "file\n"
    capsule.mount(Mount("rw", host_path=folder, mode="readWrite"))
    assert out(capsule, "cd /mnt/rw; cat file; touch sub/made; stat -c %U file") == "host\ncapsule\n"
    assert (folder / "sub/made").stat().st_uid == folder.stat().st_uid
    capsule.unmount("rw")
    assert out(capsule, "ls /mnt") == "ro\n"
    assert [mount.target for mount in capsule.get().virtual_file_system_mounts] == ["/mnt/ro", "/workspace/deep/copy"]
    capsule.delete()
    assert sorted(os.listdir(folder / "sub")) == ["inner", "made"]


def test_nested_mounts_and_a_directory_within_one(any_client, folder):
    mounts = [
        Mount("cache", "nested", target="/src/cache"),
        Mount("src", host_path=folder, mode="overlay", target="/src"),
    ]
    capsule = any_client.start(mounts=mounts, directory="/src/new")
    assert out(capsule, "touch here ../cache/x; ls ..").split() == ["cache", "file", "new", "sub"]
    with pytest.raises(OperationFailed, match="unmount that first"):
        capsule.unmount("src")


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"host_path": "/absent"}, "No such file"),
        ({"host_path": "/dev/null"}, "neither a folder nor a regular file"),
        ({"host_path": "/etc/hosts", "target": "/tmp"}, "Is a directory"),
        ({"host_path": "/proc/self/cwd"}, "cannot open"),
        ({"volume": "v", "target": "/"}, "the capsule needs"),
        ({"volume": "v", "target": "/proc/x"}, "the capsule needs"),
        ({"volume": "v", "target": "/etc/hosts"}, "/etc/hosts"),
    ],
)
def test_a_failed_mount_says_why_and_leaves_nothing(capsule, options, why):
    with pytest.raises(OperationFailed, match=why):
        capsule.mount(Mount("m", **options))
    assert (capsule.get().virtual_file_system_mounts, out(capsule, "ls /mnt")) == ([], "")


def test_bad_requests(capsule):
    with pytest.raises(InvalidParams, match="exactly one"):
        capsule.mount(Mount("m"))
    with pytest.raises(OperationFailed, match="no mount named"):
        capsule.unmount("m")


def test_no_mount_shows_the_daemons_own_folders(any_daemon, any_capsule, scratch):
    (scratch / "link").symlink_to(any_daemon.state)
    with pytest.raises(Denied):
        any_capsule.mount(Mount("m", host_path=any_daemon.state / "output"))
    for mount in (Mount("m", host_path=scratch / "link"), Mount("m", host_path=any_daemon.folder, mode="overlay")):
        with pytest.raises(OperationFailed, match="daemon's own folder"):
            any_capsule.mount(mount)
    any_capsule.mount(Mount("m", host_path=any_daemon.folder))
    assert out(any_capsule, "cd /mnt/m; ls -A state; test -S d.sock || ls log") == "log\n"


@needs_root
def test_a_caller_gets_its_own_rights_and_no_more(daemon, folder):
    make_tree(folder, {"roots": "secret", "shut/mine": "x"})
    (folder / "roots").chmod(0o600)
    (folder / "shut").chmod(0o700)
    with daemon.client(USER_ID) as client:
        capsule = client.start(mounts=[Mount("m", host_path=folder, mode="readWrite")], directory="/mnt/m")
        assert out(capsule, "stat -c %U file roots; echo x >>file") == "capsule\nnobody\n"
        for attempt in ("cat roots", "ls shut", "touch by-root", "chown 0 file"):
            assert capsule.run(attempt, elevated=True).exit_code != 0
        with pytest.raises(Denied, match="shut"):
            client.start(mounts=[Mount("m", host_path=folder / "shut")])


@needs_root
def test_writing_through_as_the_hosts_root_must_be_asked_for(capsule, scratch):
    with pytest.raises(Denied, match="asHostRoot"):
        capsule.mount(Mount("m", host_path=scratch, mode="readWrite"))
    capsule.mount(Mount("m", host_path=scratch, mode="readWrite", as_host_root=True))
    out(capsule, "touch /mnt/m/made")
    assert (scratch / "made").stat().st_uid == 0


def test_a_volume_is_shared_outlives_capsules_and_can_be_deleted(any_client):
    writer, reader = any_client.start(mounts=[Mount("v", "kept")]), any_client.start()
    out(writer, "echo kept >/mnt/v/f")
    writer.delete()
    reader.mount(Mount("v", "kept", mode="readOnly"))
    assert out(reader, "cat /mnt/v/f; ! touch /mnt/v/g") == "kept\n"
    assert "kept" in [volume.name for volume in any_client.volumes()]
    with pytest.raises(Conflict):
        any_client.delete_volume("kept")
    reader.terminate()
    any_client.delete_volume("kept")
    with pytest.raises(NotFound):
        any_client.delete_volume("kept")
    assert out(any_client.start(mounts=[Mount("v", "kept")]), "ls /mnt/v") == ""


def test_a_peer_inside_a_capsule_is_denied(any_daemon, any_capsule, scratch):
    os.chown(scratch, any_daemon.uid, any_daemon.socket.stat().st_gid)
    os.link(any_daemon.socket, scratch / "socket")
    any_capsule.mount(Mount("m", host_path=scratch))
    ask = "import socket; s = socket.socket(1); s.connect('/mnt/m/socket')"
    ask += """; s.sendall(b'{"jsonrpc":"2.0","id":1,"method":"daemon.info"}\\n'); print(s.recv(999))"""
    assert '"kind":"denied"' in out(any_capsule, ["python3", "-c", ask])


def test_a_mount_that_the_host_took_away_is_not_mistaken_for_a_later_one(capsule, scratch):
    folder = make_tree(scratch / "taken", {"cache/file": ""}, USER_ID)
    capsule.mount(Mount("h", host_path=folder))
    capsule.mount(Mount("inner", "inner", target="/mnt/h/cache"))
    shutil.rmtree(folder / "cache")
    capsule.mount(Mount("later", "later"))
    capsule.unmount("inner")
    assert "/mnt/later" in out(capsule, "cat /proc/mounts")


def test_a_mount_on_mnt_and_secrets_exclude_each_other(client):
    client.set_secret("s", "value")
    capsule = client.start(mounts=[Mount("v", volume="on-mnt", target="/mnt")])
    with pytest.raises(OperationFailed, match="something is mounted on /mnt"):
        capsule.mount_secret(SecretMount("s", "s"))
    assert out(capsule, "touch /mnt/f; ls /mnt") == "f\n"
    capsule.unmount("v")
    capsule.mount_secret(SecretMount("s", "s"))
    with pytest.raises(OperationFailed, match="the capsule needs"):
        capsule.mount(Mount("v", volume="on-mnt", target="/mnt"))
