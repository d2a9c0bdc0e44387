import base64
import contextlib
import io
import json
import os
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from capsule_client import CapsuleEnded, FileError, Limits, Mount, OperationFailed
from capsule_client.trees import records
from capsule_client.trees.receiver import Receiver
from capsule_client.wire.files import ListFiles
from support import USER_ID, eventually, make_tree, out, tree_of


def errno_of(attempt, *arguments, **options):
    with pytest.raises(FileError) as caught:
        attempt(*arguments, **options)
    return caught.value.errno


def test_each_call(any_capsule):
    capsule, data = any_capsule, os.urandom(9_000_000)
    capsule.write_file("a b/c/'x'", data, mode=0o440)
    capsule.write_file("log", "one\n")
    capsule.write_file("log", "two\n", append=True)
    assert (capsule.read_file("/workspace/a b/c/'x'"), capsule.read_file("log", 2, 4)) == (data, b"e\ntw")
    capsule.symlink("link", "a b/c")
    found = capsule.stat("link/")
    assert (found.name, found.kind, found.target, found.real_path) == ("link", "symlink", "a b/c", "/workspace/a b/c")
    assert [(e.name, e.kind, e.size, e.mode) for e in capsule.list_files("link")] == [("'x'", "file", 9_000_000, 0o440)]
    capsule.mkdir("/dev/shm/p/q")
    capsule.move("a b", "/dev/shm/p/q")
    capsule.remove("link")
    assert errno_of(capsule.remove, "/dev/shm/p") == "ENOTEMPTY"
    assert out(capsule, "ls; stat -c %U log /dev/shm/p/q/c/*") == "log\ncapsule\ncapsule\n"
    capsule.remove("/dev/shm/p", recursive=True)
    assert b"Name:\tcapsule-init" in capsule.read_file("/proc/1/status")


def test_calls_have_the_users_rights_stay_inside_and_never_hang(any_capsule, scratch):
    (scratch / "canary").write_text("host")
    out(
        any_capsule, f"ln -s {scratch} out; ln -s ../../../..{scratch}/canary up; mkfifo pipe; echo >shut; chmod 0 shut"
    )
    cases = {
        "out/canary": "ENOENT",
        "up": "ENOENT",
        "shut": "EACCES",
        "/tmp": "EISDIR",
        "pipe": "EINVAL",
        "/dev/zero": "EINVAL",
    }
    assert {path: errno_of(any_capsule.read_file, path) for path in cases} == cases
    for path in ("pipe", "/tmp", "/dev/null", "shut", "/proc/1/root/x", "/proc/self/cwd/x", "/usr/x"):
        assert errno_of(any_capsule.write_file, path, "x")


def test_writes_are_applied_in_the_order_sent_and_bypass_the_queue(daemon, capsule):
    capsule.exec("sleep 99")
    with daemon.raw() as raw:
        for n in range(200):
            raw.send(
                "files.write",
                n,
                capsuleId=capsule.id,
                path="f",
                data=base64.b64encode(b"%d " % n).decode(),
                append=True,
            )
        assert all("result" in raw.receive() for _ in range(200))
    assert capsule.read_file("f").split() == [b"%d" % n for n in range(200)]


def test_a_listing_pages_through_names_that_are_not_utf8(client, capsule):
    out(capsule, r"touch a $'\xfe' $'\xff' z")
    names, after = [], None
    while True:
        page = client.call(ListFiles(capsule.id, limit=1, after=after))
        names += [entry.name for entry in page.items]
        if not (after := page.next):
            break
    assert names == ["a", "z", "\ufffd", "\ufffd"]


def test_an_ended_capsules_files_can_be_read_but_not_changed(any_client, any_capsule):
    any_capsule.write_file("kept", "x")
    any_capsule.terminate()
    assert (any_capsule.read_file("kept"), [entry.name for entry in any_capsule.list_files()]) == (b"x", ["kept"])
    with pytest.raises(CapsuleEnded):
        any_capsule.write_file("kept", "y")
    with any_client.start(ephemeral=True) as gone:
        gone.write_file("f", "x")
    with pytest.raises(CapsuleEnded, match="removed"):
        gone.read_file("f")


def test_a_tree_survives_the_trip_in_and_out(any_capsule, scratch):
    source = scratch / "tree"
    (source / "empty").mkdir(parents=True)
    (source / "shut").mkdir()
    (source / "shut/big").write_bytes(os.urandom(3_000_000))
    (source / os.fsdecode(b"odd \xff\n")).touch(0o751)
    (source / "dangling").symlink_to("/absent")
    os.mkfifo(source / "fifo")
    (source / "shut").chmod(0o555)
    counted = []
    any_capsule.upload(source, progress=counted.append)
    any_capsule.upload(f"{source}/.", "deep/copy")
    any_capsule.upload(source / "shut/big", "renamed")
    any_capsule.terminate()
    any_capsule.download("tree", scratch / "back")
    any_capsule.download("deep/copy", scratch)
    any_capsule.download("renamed", f"{scratch}/new/")
    assert tree_of(source) == tree_of(scratch / "back") == tree_of(scratch / "copy")
    assert sum(counted) == (scratch / "new/renamed").stat().st_size == 3_000_000
    for folder in scratch.glob("*/shut"):
        folder.chmod(0o755)


def test_a_download_never_writes_outside_or_keeps_setuid(capsule, scratch):
    outside, destination = scratch / "outside", scratch / "destination"
    outside.mkdir()
    destination.mkdir()
    (outside / "file").write_text("host")
    out(
        capsule,
        f"mkdir one two; ln -s {outside} one/folder; ln -s {outside}/file one/file; touch one/s; chmod 4755 one/s",
    )
    out(capsule, "echo capsule >two/file; mkdir two/folder; echo capsule >two/folder/file")
    capsule.download("one/.", destination)
    with pytest.raises(NotADirectoryError):
        capsule.download("two/.", destination)
    capsule.download("two/file", destination)
    assert ((outside / "file").read_text(), (destination / "file").read_text()) == ("host", "capsule\n")
    assert stat.S_IMODE((destination / "s").stat().st_mode) == 0o755


@pytest.mark.parametrize("name", [b"..", b"../x", b"/x", b"", b"a\0b"])
def test_a_forged_stream_is_refused(scratch, name):
    forged = [(records.FOLDER, b"top"), (records.FILE, name), (records.END, b""), (records.END, b"")]
    stream = io.BytesIO(b"".join(records.HEADER.pack(kind, 0o755, len(data)) + data for kind, data in forged))
    with pytest.raises(records.BrokenStream):
        Receiver(stream, print).receive(bytes(scratch / "top"))
    assert list(scratch.iterdir()) == []


def test_a_failed_copy_names_the_file(capsule, scratch):
    (scratch / "big").write_bytes(bytes(20_000_000))
    with pytest.raises(FileError, match="/usr/big"):
        capsule.upload(scratch / "big", "/usr")
    out(capsule, "mkdir d; touch d/shut; chmod 0 d/shut")
    with pytest.raises(FileError, match="/workspace/d/shut"):
        capsule.download("d", scratch)
    with pytest.raises(FileNotFoundError):
        capsule.upload(scratch / "absent")


def test_a_client_that_does_not_read_holds_up_nobody(daemon, capsule):
    result = capsule.run("head -c 4000000 /dev/zero | tee f")
    with daemon.raw() as reads, daemon.raw() as mixed:
        for _ in range(10):
            reads.send("files.read", capsuleId=capsule.id, path="f")
        mixed.send("commands.attach", commandId=result.command_id)
        mixed.send("files.upload", 2, capsuleId=capsule.id, path="x")
        assert all(capsule.stat("f").size == 4_000_000 for _ in range(20))
        capsule.kill()
        while "id" not in (answer := mixed.receive()):
            pass
        assert (answer["id"], answer["error"]["code"]) == (2, -32600)
        assert all("result" in reads.receive() for _ in range(10))


def test_a_batch_cannot_pile_up_answers(daemon, capsule):
    out(capsule, "head -c 4000000 /dev/zero >f")
    read = {"jsonrpc": "2.0", "id": 1, "method": "files.read", "params": {"capsuleId": capsule.id, "path": "f"}}
    with daemon.raw() as raw:
        kinds = [answer.get("error", {}).get("code") for answer in raw.say(json.dumps([read] * 14).encode())]
    assert kinds == [None] * 12 + [-32005] * 2


def test_a_move_that_cannot_work_changes_nothing(daemon, capsule, scratch):
    folder = make_tree(scratch / "f", {"file": "host"}, USER_ID)
    capsule.mount(Mount("ro", host_path=folder))
    capsule.mount(Mount("rw", host_path=folder, mode="readWrite"))
    capsule.write_file("kept", "kept")
    assert [errno_of(capsule.move, path, "kept") for path in ("/mnt/ro/file", "/mnt/rw", "/dev/zero")] == [
        "EROFS",
        # With one id, the user owns `/mnt` too.
        "EACCES" if daemon.info.features["users"] else "ENOTDIR",
        "EBUSY",
    ]
    assert out(capsule, "ls -A; cat kept /mnt/rw/file") == "kept\nkepthost"


def test_an_absurd_path_is_an_error_and_no_more(capsule):
    assert errno_of(capsule.mkdir, "d/" * 1500) == "ENAMETOOLONG"
    with pytest.raises(OperationFailed, match="deep"):
        capsule.mount(Mount("m", "v", target="d/" * 1500))
    assert errno_of(capsule.read_file, f"/proc/{capsule.spawn('sleep 99').wait(0).pid}/environ") == "EACCES"


def test_a_listing_follows_the_folder_from_page_to_page(daemon, capsule):
    capsule.run("touch a b d e", check=True)
    with daemon.raw() as raw:
        first = raw.ask("files.list", capsuleId=capsule.id, path=".", limit=2)["result"]
        capsule.run("rm d; touch c", check=True)
        second = raw.ask("files.list", capsuleId=capsule.id, path=".", limit=2, after=first["next"])["result"]
    assert [item["name"] for item in first["items"] + second["items"]] == ["a", "b", "c", "e"]
    assert second["next"] is None


@pytest.mark.parametrize("name", ["big", "."])
def test_a_file_copied_onto_itself_stays_whole(capsule, scratch, name):
    text = "0123456789" * 800_000
    folder = make_tree(scratch / "f", {"big": text}, USER_ID)
    capsule.mount(Mount("m", host_path=folder, mode="readWrite"))
    capsule.upload(f"{folder}/{name}", "/mnt/m")
    capsule.download(f"/mnt/m/{name}", folder)
    assert [path.read_text() == text for path in folder.iterdir()] == [True]


def test_a_shorter_file_replaces_a_longer(capsule, scratch):
    capsule.write_file("file", "new")
    capsule.download("file", make_tree(scratch, {"file": "old and long"}))
    assert (scratch / "file").read_text() == "new"


@pytest.mark.parametrize("disk", [None, 64 * 2**20])
def test_a_move_to_another_mount_keeps_what_a_rename_would(client, feature, disk):
    feature("users", *["diskLimit"] * bool(disk))
    capsule = client.start(mounts=[Mount("v", f"moved-{disk}")], limits=Limits(disk_bytes=disk))
    look = "cd {}; stat -c '%n %F %a %u %h %Y' tree/* file"
    before = out(capsule, f"mkdir tree; touch file tree/a; ln tree/a tree/b; mkfifo tree/p; {look.format('.')}")
    for name in ("tree", "file"):
        capsule.move(name, f"/mnt/v/{name}", user="root")
    assert out(capsule, look.format("/mnt/v")) == before
    out(capsule, "mkdir shut; touch shut/file; chmod 0 shut/file")
    assert errno_of(capsule.move, "shut", "/mnt/v/shut") == "EACCES"
    assert out(capsule, "ls -A /mnt/v shut") == "/mnt/v:\nfile\ntree\n\nshut:\nfile\n"


@pytest.mark.parametrize("source", ["key", "."])
def test_a_file_that_is_copied_over_keeps_its_mode(capsule, scratch, source):
    make_tree(scratch, {"key": "host"})
    out(capsule, "echo old >key; chmod 4700 key")
    capsule.upload(f"{scratch}/{source}")
    assert out(capsule, "stat -c %a key; cat key; echo new >key") == "700\nhost"
    (scratch / "key").chmod(0o600)
    capsule.download(source, scratch)
    assert ((scratch / "key").read_text(), stat.S_IMODE((scratch / "key").stat().st_mode)) == ("new\n", 0o600)


def test_holes_stay_holes_and_overwrite_what_was_there(capsule, scratch):
    out(capsule, "echo a >holes; truncate -s 20M holes; echo b >>holes; truncate -s 40M holes")
    (scratch / "full").write_bytes(b"x" * 5_000_000)
    for name in ("new", "full"):
        capsule.download("holes", scratch / name)
        assert (scratch / name).read_bytes() == b"a\n".ljust(20 << 20, b"\0") + b"b\n".ljust(20 << 20, b"\0")
    capsule.upload(scratch / "new")
    assert int(out(capsule, "cmp new holes && stat -c %b new")) * 512 < 3 << 20


def test_a_broken_copy_leaves_the_destination_as_it_was(any_capsule, scratch):
    def give_up(_):
        raise KeyError

    (scratch / "old").write_text("kept")
    (scratch / "large").write_bytes(bytes(3 * records.CHUNK))
    any_capsule.write_file("old", "kept")
    any_capsule.upload(scratch / "large")
    for name in ("old", "new"):
        with pytest.raises(KeyError):
            any_capsule.download("large", scratch / name, progress=give_up)
        with pytest.raises(KeyError):
            any_capsule.upload(scratch / "large", name, progress=give_up)
    assert sorted(os.listdir(scratch)) == ["large", "old"] and (scratch / "old").read_text() == "kept"
    eventually(lambda: out(any_capsule, "ls -A; cat old") == "large\nold\nkept")


def test_a_file_of_the_kernels_can_be_written(capsule):
    path = f"/proc/{capsule.spawn(['sleep', '99']).wait(0).pid}/coredump_filter"
    capsule.write_file(path, "1")
    assert capsule.read_file(path) == b"00000001\n"


def test_a_date_before_1970(capsule):
    capsule.run("touch -d '1960-01-02 03:04:05.5 UTC' old")
    assert capsule.stat("old").modified == "1960-01-02T03:04:05.5000000Z"


@pytest.mark.parametrize("kind", ["true", "ln f other", "mv f real; ln -s real f", "chmod 555 ."])
@pytest.mark.parametrize("append", [False, True])
def test_a_write_that_does_not_fit_leaves_the_old_content(client, feature, kind, append):
    feature("diskLimit")
    capsule = client.start(limits=Limits(disk_bytes=16 * 2**20))
    names = out(capsule, f"echo precious >f; head -c 1M /dev/zero >/tmp/room; {kind}; ls -A")
    capsule.run("cat /dev/zero >/tmp/full; rm /tmp/room")
    for size in (3 * 2**20, 9 * 2**20):
        assert errno_of(capsule.write_file, "f", bytes(size), append=append) == "ENOSPC"
        assert out(capsule, "cat f; ls -A") == f"precious\n{names}"
    out(capsule, "rm /tmp/full")
    for data in (b"longer than it was", os.urandom(5_000_000), b"short", b""):
        before = capsule.read_file("f") * append
        capsule.write_file("f", data, append=append)
        assert {capsule.read_file(name) for name in names.split()} == {before + data}


def test_copies_into_one_new_folder_at_once_are_merged(capsule, scratch):
    sources = [make_tree(scratch / side, {f"shared/{side}{n}": side for n in range(200)}) for side in "ab"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: capsule.upload(f"{source}/.", "new"), sources))
    assert out(capsule, "ls -A . new; ls -A new/shared | wc -l") == ".:\nnew\n\nnew:\nshared\n400\n"


def test_a_move_that_was_killed_while_removing_its_source_can_be_repeated(capsule):
    out(capsule, "mkdir -p tree/sub; touch tree/a tree/sub/b; cp -a tree /dev/shm; rm tree/a")
    assert errno_of(capsule.move, "tree", "/dev/shm/tree") == "ENOTEMPTY"
    capsule.mkdir(f"/dev/shm/.capsuled-{zlib.crc32(b'tree'):08x}-0")
    capsule.move("tree", "/dev/shm/tree")
    assert out(capsule, "find . /dev/shm -mindepth 1 -printf '%P\n' | sort").split() == [
        *("tree", "tree/a", "tree/sub", "tree/sub/b")
    ]


def test_a_move_between_two_mounts_of_one_folder_loses_nothing(client):
    capsule = client.start(mounts=[Mount(name, "twice") for name in "ab"], directory="/mnt")
    out(capsule, "mkdir -p a/d; echo precious >a/d/f")
    capsule.move("a/d/f", "b/d/f")
    assert errno_of(capsule.move, "a/d", "b/d/within") == "EINVAL"
    assert out(capsule, "ls -A a/d; cat a/d/f; rm -r a/d") == "f\nprecious\n"


def test_a_move_keeps_what_is_written_during_its_copy(capsule):
    out(capsule, "mkdir tree; head -c 100M /dev/zero >tree/large")
    writer = capsule.spawn("echo up; for n in $(seq 99999); do echo >tree/$n || break; done")
    writer.expect("up")
    with contextlib.suppress(FileError):
        capsule.move("tree", "/dev/shm/tree")
    writer.cancel()
    numbers = {int(name) for name in out(capsule, "ls tree /dev/shm/tree; :").split() if name.isdigit()}
    assert numbers and numbers == set(range(1, len(numbers) + 1))


def test_a_write_stays_in_the_file_that_a_command_is_writing(capsule):
    writer = capsule.spawn("exec 3>>log; echo up; read; echo later >&3", input=True)
    writer.expect("up")
    capsule.write_file("log", "new\n")
    writer.write("\n")
    assert (writer.wait().exit_code, capsule.read_file("log")) == (0, b"new\nlater\n")
