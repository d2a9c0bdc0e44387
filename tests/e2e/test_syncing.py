"""An overlay's copy of its host folder: what it shows, what a sync brings, and what capsules share."""

import contextlib
import os
import random
import shutil

import pytest

from capsule_client import Conflict, Denied, FileError, InvalidParams, LimitExceeded, Limits, Mount, NotFound
from capsuled.workers.helpers.overlays.manifest import COPY, Manifest
from support import USER_ID, eventually, make_tree, needs_root, on_host, out, running_daemon, tree_of

FILES = {"edit": "old\n", "same": "same\n", "gone": "x", "a/one": "1", "a/b/two": "2", "c/three": "3"}
WATCH = """
import ctypes, os, struct
libc = ctypes.CDLL(None)
fd = libc.inotify_init()
libc.inotify_add_watch(fd, b"/src", 0x3C2), libc.inotify_add_watch(fd, b"/src/a", 0x3C2)
print("watching", flush=True)
wanted = {b"edit", b"gone", b"new"}
while wanted:
    data = os.read(fd, 65536)
    while data:
        size = struct.unpack_from("iIII", data)[3]
        wanted.discard(data[16 : 16 + size].rstrip(b"\\0"))
        data = data[16 + size :]
"""


@pytest.fixture
def folder(scratch):
    return make_tree(scratch / "folder", FILES, USER_ID)


@pytest.fixture(params=[False, True], ids=["shared", "own"])
def own_copy(request):
    return request.param


def start(client, folder, limits=None, **options):
    mount = Mount("m", host_path=folder, mode="overlay", target="/src", **options)
    return client.start(mounts=[mount], directory="/src", limits=limits)


def listed(capsule):
    return [f"{each.change[0]} {each.path.removeprefix('/src/')}{'!' * each.conflict}" for each in capsule.diff("/src")]


def seen(capsule, scratch):
    shutil.rmtree(scratch / "seen", ignore_errors=True)
    capsule.download("/src", scratch / "seen")
    return tree_of(scratch / "seen")


def stored_copies(daemon):
    return list(daemon.state.glob("layers/*/manifest"))


def test_an_overlay_shows_the_folder_as_it_was_until_a_sync(any_client, folder, scratch, own_copy):
    capsule, before = start(any_client, folder, own_copy=own_copy), tree_of(folder)
    on_host(
        folder,
        "echo new >>edit; rm gone; mv a z; chmod 700 c; ln -s edit link; rm same; mkdir -m 750 same; touch same/f",
    )
    assert seen(capsule, scratch) == before and listed(capsule) == []
    synced = capsule.sync_changes()
    assert (synced.added, synced.modified, synced.deleted, synced.conflicts) == (6, 3, 5, [])
    assert seen(capsule, scratch) == tree_of(folder) and listed(capsule) == []
    assert out(capsule, "echo more >>z/one; stat -c %U z z/b/two link | uniq") == "capsule\n"


def test_watchers_hear_of_a_sync(any_client, folder, own_copy):
    capsule = start(any_client, folder, own_copy=own_copy)
    watcher = capsule.spawn(["python3", "-c", WATCH])
    watcher.expect("watching")
    on_host(folder, "echo new >edit; rm gone; touch a/new")
    capsule.sync_changes()
    assert watcher.wait().exit_code == 0


@pytest.mark.parametrize(
    ("inside", "outside", "named"),
    [
        ("echo mine >edit", "echo theirs >edit", "edit"),
        ("rm edit", "echo theirs >edit", "edit"),
        ("echo mine >edit", "rm edit", "edit"),
        ("echo mine >new", "mkdir new; touch new/f", "new"),
        ("rm -r a", "touch a/b/new", "a"),
        ("touch a/b/new", "rm -r a", "a/b/new"),
    ],
)
def test_a_sync_keeps_and_names_what_both_changed(client, folder, scratch, own_copy, inside, outside, named):
    capsule = start(client, folder, own_copy=own_copy)
    out(capsule, inside)
    mine = seen(capsule, scratch).get(named)
    on_host(folder, f"{outside}; echo also >same")
    for _ in range(2):
        assert capsule.sync_changes().conflicts == [f"/src/{named}"]
        assert seen(capsule, scratch).get(named) == mine and out(capsule, "cat same") == "also\n"
    with pytest.raises(Conflict):
        capsule.apply_changes("m")
    assert capsule.sync_changes(prefer_host=[named]).conflicts == []
    capsule.apply_changes("m")
    assert seen(capsule, scratch) == tree_of(folder)


def test_a_sync_leaves_a_file_that_the_capsule_has_open_for_writing(client, folder, own_copy):
    capsule = start(client, folder, own_copy=own_copy)
    writer = capsule.spawn("exec 3>>edit; echo open; read; echo mine >&3", input=True)
    writer.expect("open")
    on_host(folder, "echo theirs >edit")
    assert capsule.sync_changes().conflicts == ["/src/edit"]
    writer.write("\n")
    writer.wait()
    assert out(capsule, "cat edit") == "old\nmine\n"


def test_a_synced_source_is_newer_than_what_the_capsule_built_before(client, folder, own_copy):
    capsule = start(client, folder, own_copy=own_copy)
    on_host(folder, "echo new | tee edit same; touch -d @2000 edit; touch -d @1000 same")
    out(capsule, "touch built")
    capsule.sync_changes()
    assert out(capsule, "ls -tr built edit same").split() == ["built", "same", "edit"]


@pytest.mark.parametrize("on", ["host", "capsule"])
def test_a_write_that_keeps_the_size_and_the_time_is_seen(client, folder, own_copy, on):
    on_host(folder, "touch -d @1000 edit")
    capsule = start(client, folder, own_copy=own_copy)
    capsule.sync_changes(), listed(capsule)
    script = "echo new >edit; touch -d @1000 edit"
    if on == "host":
        on_host(folder, script)
        assert capsule.sync_changes().modified == 1
    else:
        out(capsule, script)
        assert listed(capsule) == ["m edit"]


STEPS = [
    "echo $N >{p}", "echo $N >>{p}", "rm -rf {p}", "mkdir -p {p}", "mv -T {p} {q}", "chmod 750 {p}", "touch {p}",
    "rm -rf {p}; ln -s nowhere {p}", "rm -rf {p}; mkdir {p}", "rm -rf {p}; echo $N >{p}", "mv {p} {q}/",
]  # fmt: skip
PATHS = ["edit", "gone", "a", "a/b", "a/one", "a/b/two", "c", "c/a", "new", "new/b", "c/three"]


def random_script(chance, label):
    steps = [chance.choice(STEPS).format(p=chance.choice(PATHS), q=chance.choice(PATHS)) for _ in range(4)]
    return "set +e; exec 2>/dev/null\n" + "".join(f"N={label}{n}; {step}\n" for n, step in enumerate(steps)) + "true"


def texts(tree):
    return {content for _, content in tree.values() if isinstance(content, bytes)}


@pytest.mark.parametrize("seed", range(10))
def test_whatever_both_sides_do_neither_loses_its_writing_and_they_can_be_made_equal(
    client, folder, scratch, own_copy, seed
):
    chance, capsule = random.Random(seed), start(client, folder, own_copy=own_copy)
    for turn in range(4):
        agreed = texts(tree_of(folder))
        out(capsule, random_script(chance, f"in{turn}"))
        on_host(folder, random_script(chance, f"out{turn}"))
        mine, theirs = texts(seen(capsule, scratch)) - agreed, texts(tree_of(folder)) - agreed
        for _ in range(2):
            if chance.random() < 0.5:
                capsule.sync_changes()
            else:
                before, planned = tree_of(folder), capsule.review_changes("m").changes
                capsule.apply_changes("m", skip_conflicts=True)
                written = {path for path, _ in before.items() ^ tree_of(folder).items()}
                assert written == {each.path.removeprefix("/src/") for each in planned if not each.conflict}
        assert mine <= texts(seen(capsule, scratch)) and theirs <= texts(tree_of(folder))
        assert capsule.sync_changes(prefer_host=["."]).conflicts == []
        capsule.apply_changes("m")
        assert seen(capsule, scratch) == tree_of(folder) and listed(capsule) == []


def test_capsules_on_one_folder_share_its_copy_also_after_a_restart(own_daemon, folder, scratch):
    with own_daemon.client() as client:
        first, before = start(client, folder), tree_of(folder)
        own_daemon.restart()
        on_host(folder, "echo new >edit; rm -r a")
        second = start(client, folder)
        assert seen(second, scratch) == tree_of(folder) and listed(second) == []
        assert len(stored_copies(own_daemon)) == 1
        on_host(folder, "touch $(seq 100)")
        third = start(client, folder)
        assert seen(third, scratch) == tree_of(folder) and seen(first, scratch) == before
        assert len({(copy.parent / "upper/same").stat().st_ino for copy in stored_copies(own_daemon)}) == 1
        first.delete(), second.delete()
        eventually(lambda: len(stored_copies(own_daemon)) == 1)
        on_host(folder, "echo later >same")
        assert third.sync_changes().modified == 1


def test_a_fork_has_the_parents_changes_and_goes_its_own_way(any_client, folder, own_copy):
    capsule = start(any_client, folder, own_copy=own_copy)
    out(capsule, "echo mine >edit; rm -r a")
    (fork,) = capsule.fork()
    capsule.delete()
    on_host(folder, "echo theirs >same")
    assert fork.sync_changes().conflicts == [] and out(fork, "cat same") == "theirs\n"
    assert listed(fork) == ["d a", "d a/b", "d a/b/two", "d a/one", "m edit"]


def test_a_large_folder_is_copied_and_applied_whole(any_client, folder, scratch):
    make_tree(folder, {f"many/{n % 7}/{n}": str(n) for n in range(1500)}, USER_ID)
    capsule = start(any_client, folder)
    out(capsule, "cp -r many more")
    assert capsule.apply_changes("m").added == 1508
    assert seen(capsule, scratch) == tree_of(folder) and listed(capsule) == []


def test_only_some_paths_can_be_applied_and_conflicts_passed_over(any_client, folder):
    capsule = start(any_client, folder)
    out(capsule, "mkdir -p new/deep; touch new/deep/f new/g; echo mine | tee edit same a/one")
    on_host(folder, "echo theirs >edit")
    capsule.apply_changes("m", ["new/deep/f", "/src/a"])
    assert listed(capsule) == ["m edit!", "a new/g", "m same"]
    with pytest.raises(NotFound, match="no change at tpyo"):
        capsule.apply_changes("m", ["same", "tpyo"])
    with pytest.raises(InvalidParams, match="outside"):
        capsule.apply_changes("m", ["../etc"])
    assert capsule.apply_changes("m", skip_conflicts=True).conflicts == ["/src/edit"]
    assert on_host(folder, "cat edit same") == "theirs\nmine\n"


def test_mount_points_and_their_folders_are_no_change(any_client, folder, own_copy):
    mounts = [
        Mount("m", host_path=folder, mode="overlay", target="/src", own_copy=own_copy),
        Mount("deep", "deep", target="/src/x/y/cache"),
        Mount("covering", "covering", target="/src/a/b"),
        Mount("file", host_path=folder / "same", target="/src/c/file"),
    ]
    capsule, before = any_client.start(mounts=mounts, directory="/src"), tree_of(folder)
    out(capsule, "touch x/y/cache/f a/b/f")
    assert listed(capsule) == [] and not capsule.review_changes("m").has_work
    capsule.apply_changes("m")
    assert tree_of(folder) == before
    out(capsule, "touch x/mine")
    assert listed(capsule) == ["a x", "a x/mine"]


def test_what_is_hidden_is_never_copied_and_never_overwritten(daemon, client, folder, own_copy):
    make_tree(folder, {"keys/id": "never-copied-key", "a/x.pem": "never-copied-pem", "a/public.pem": ""}, USER_ID)
    capsule = start(client, folder, own_copy=own_copy, hide=["/keys", "*.pem", "!public.pem"])
    assert capsule.sync_changes().hidden == ["/src/a/x.pem", "/src/keys"]
    assert out(capsule, "ls . a").count("pem") == 1 and daemon.files_with("never-copied-") == []
    out(capsule, "echo mine >a/x.pem")
    with pytest.raises(Conflict, match=r"a/x\.pem"):
        capsule.apply_changes("m")
    out(capsule, "rm -r a")
    capsule.apply_changes("m", skip_conflicts=True)
    assert os.listdir(folder / "a") == ["x.pem"]


@needs_root
def test_a_copy_holds_only_what_its_caller_may_read(daemon, folder):
    make_tree(folder, {"roots": "never-copied-root", "shut/inner": "never-copied-shut", "open": "public"})
    (folder / "roots").chmod(0o600), (folder / "shut").chmod(0o700)
    with daemon.client(USER_ID) as client:
        capsule = start(client, folder)
        assert out(capsule, "cat open; ls shut; test ! -e roots", elevated=True) == "public"
        capsule.sync_changes()
        out(capsule, "echo mine >roots")
        assert listed(capsule) == ["m roots!"] and b"hunter2" not in capsule.patch("m")
    assert daemon.files_with("never-copied-") == []


@pytest.mark.parametrize("mode", ["readOnly", "readWrite", "overlay"])
def test_a_single_file_can_be_mounted(any_capsule, folder, mode):
    any_capsule.mount(Mount("f", host_path=folder / "edit", mode=mode, target="/root/deep/settings"))
    assert out(any_capsule, "ls /root/deep; cat /root/deep/settings") == "settings\nold\n"
    is_written = any_capsule.run("echo mine >>/root/deep/settings").exit_code == 0
    assert (is_written, (folder / "edit").read_text()) == (
        mode != "readOnly",
        "old\n" + "mine\n" * (mode == "readWrite"),
    )
    any_capsule.unmount("f")
    assert out(any_capsule, "ls /root/deep") == ""


def test_an_overlay_of_one_file_is_synced_and_applied(any_capsule, folder):
    any_capsule.mount(Mount("f", host_path=folder / "edit", mode="overlay", target="/opt/settings"))
    on_host(folder, "sed -i s/old/theirs/ edit; touch other")
    assert any_capsule.sync_changes().modified == 1
    out(any_capsule, "echo mine >>/opt/settings")
    assert [(each.path, each.change) for each in any_capsule.diff("/opt")] == [("/opt/settings", "modified")]
    any_capsule.apply_changes("f")
    assert (folder / "edit").read_text() == "theirs\nmine\n"


def test_a_path_in_a_read_only_mount_can_be_hidden(any_capsule, folder):
    any_capsule.mount(Mount("m", host_path=folder, hide=["edit", "a/b", "absent"]))
    assert out(any_capsule, "cd /mnt/m; cat edit same; ls a/b") == "same\n"
    with pytest.raises(InvalidParams, match="patterns only for an overlay"):
        any_capsule.mount(Mount("other", host_path=folder, hide=["*.pem"]))


def test_an_unmounted_overlay_can_be_mounted_again_with_its_changes(any_capsule, folder):
    mount = Mount("m", host_path=folder, mode="overlay")
    any_capsule.mount(mount)
    out(any_capsule, "echo mine >/mnt/m/edit")
    any_capsule.unmount("m")
    any_capsule.mount(mount, keep_changes=True)
    assert out(any_capsule, "cat /mnt/m/edit") == "mine\n" and any_capsule.get().unmounted_overlays == []


def test_what_a_shared_copy_holds_does_not_count_against_a_disk_limit(client, folder, feature):
    feature("diskLimit")
    for name in ("first", "second"):
        (folder / name).write_bytes(os.urandom(6 * 2**20))
        capsule = start(client, folder, Limits(disk_bytes=8 * 2**20))
        out(capsule, f"cmp -n 1 {name} {name}; head -c 2M {name} >copy")
        on_host(folder, f"echo {name} >edit")
        assert capsule.sync_changes().modified == 1 and listed(capsule) == ["a copy"]


@needs_root
def test_a_folder_that_does_not_fit_is_refused_before_it_is_copied(folder):
    (folder / "large").write_bytes(bytes(3 * 2**20))
    with running_daemon(config='perUser.diskBytes = "2M"') as daemon, daemon.client(USER_ID) as client:
        with pytest.raises(LimitExceeded, match=r"a copy of .*folder takes .* hide part of it"):
            start(client, folder)
        assert client.capsules() == [] and eventually(lambda: not stored_copies(daemon))


def test_a_copy_that_a_power_cut_may_have_torn_is_never_applied(own_daemon, folder, own_copy):
    with own_daemon.client() as client:
        capsule = start(client, folder, own_copy=own_copy)
        (marker,) = (path for path in own_daemon.state.rglob("flushed") if (path.parent / "upper/edit").exists())
        eventually(lambda: marker.read_bytes().startswith(b"flushed"))
        marker.write_text("the id of an earlier boot")
        with pytest.raises(Conflict, match="went down"):
            capsule.apply_changes("m")


def test_what_a_killed_sync_wrote_never_passes_for_the_capsules_work(own_daemon, folder):
    with own_daemon.client() as client:
        capsule = start(client, folder, own_copy=True)
        (manifest,) = own_daemon.state.glob("capsules/*/mounts/*/manifest")
        before = manifest.read_bytes()
        on_host(folder, "echo trial | tee edit new")
        capsule.sync_changes()
        # This is what the manifest holds if the helper is killed after its last write.
        manifest.write_bytes(before)
        with contextlib.closing(Manifest(str(manifest.parent))) as unfinished:
            unfinished.begin_writing(COPY, ["edit", "new", "same"])
        on_host(folder, "echo old >edit; rm new; echo later >same")
        assert listed(capsule) == ["m edit!", "a new!"]
        assert capsule.sync_changes().modified == 1


@needs_root
def test_roots_mounts_in_a_users_capsule_are_never_opened_again_for_that_user(daemon, client, folder, scratch):
    shut = make_tree(scratch / "shut", {"edit": "hunter2", "hidden": ""})
    shut.chmod(0o700)
    with daemon.client(USER_ID) as user:
        capsule = user.start()
        client.capsule(capsule.id).mount(Mount("m", host_path=folder))
        client.capsule(capsule.id).mount(Mount("o", host_path=shut, mode="overlay", hide=["hidden"]))
        out(capsule, "touch /mnt/o/hidden")
        assert capsule.diff("/mnt/o") == []
        capsule.terminate()
        folder.rename(scratch / "away"), folder.symlink_to(shut)
        with pytest.raises(Denied):
            capsule.resume()
        with pytest.raises(FileError):
            capsule.read_file("/mnt/m/edit")
