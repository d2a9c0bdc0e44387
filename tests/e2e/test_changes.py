import os
import random
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from capsule_client import Conflict, FileError, Limits, Mount, OperationFailed
from capsule_client.wire.changes import Diff
from support import USER_ID, daemon_after, eventually, is_alive, make_tree, needs_root, out, running_daemon, tree_of

FILES = {"edit": "old\n", "same": "same\n", "gone": "x", "a/one": "1", "a/b/two": "2", "c/three": "3"}


@pytest.fixture
def folder(scratch):
    return make_tree(scratch / "folder", FILES, USER_ID)


def on_a_copy(client, folder):
    return client.start(mounts=[Mount("m", host_path=folder, mode="overlay", target="/src")], directory="/src")


def listed(capsule, path="/src"):
    return [f"{change.change[0]} {change.path.removeprefix('/src/')}" for change in capsule.diff(path)]


def test_diff_lists_real_changes_only(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo new >edit; touch same; rm gone; mv a z; chmod +x c/three; ln -s edit link; touch /tmp/t")
    expected = ["d a", "d a/b", "d a/b/two", "d a/one", "m c/three", "m edit", "d gone", "a link"]
    expected += ["a z", "a z/b", "a z/b/two", "a z/one"]
    assert listed(capsule) == expected
    capsule.terminate()
    assert (listed(capsule, "/"), listed(capsule, "z/b")) == ([*expected, "a /tmp/t"], ["a z/b", "a z/b/two"])
    first = any_client.call(Diff(capsule.id, limit=3))
    assert first.items + any_client.call(Diff(capsule.id, after=first.next)).items == capsule.diff()


def test_diff_covers_the_image(capsule, feature):
    feature("writableHostImage")
    out(capsule, "rm /usr/bin/tac; echo >>/etc/hosts; chown 5 /usr/bin/nl; touch /usr/bin/tr", elevated=True)
    assert listed(capsule, "/") == ["m /etc/hosts", "m /usr/bin/nl", "d /usr/bin/tac", "a /workspace"]


STEPS = [
    "echo $N >{p}", "echo $N >>{p}", "rm -rf {p}", "mkdir -p {p}", "mv -T {p} {q}", "chmod 750 {p}",
    "rm -rf {p}; ln -s nowhere {p}", "rm -rf {p}; mkdir {p}", "rm -rf {p}; echo $N >{p}",
    *["mv -T {p} {q}", "mv {p} {q}/"] * 3,
]  # fmt: skip
PATHS = ["edit", "gone", "a", "a/b", "a/one", "a/b/two", "c", "c/a", "new", "new/b", "c/three"]


@pytest.mark.parametrize("seed", range(12))
def test_applying_gives_what_the_same_steps_give_on_the_host(any_client, folder, scratch, seed):
    chance, direct = random.Random(seed), shutil.copytree(folder, scratch / "direct")
    capsule = on_a_copy(any_client, folder)
    for turn in range(3):
        steps = [chance.choice(STEPS).format(p=chance.choice(PATHS), q=chance.choice(PATHS)) for _ in range(9)]
        script = "\n".join(f"N={turn}{n}; {step}" for n, step in enumerate(steps))
        capsule.run(script)
        subprocess.run(["bash", "-c", script], cwd=direct, capture_output=True, umask=0o022)
        if seed % 2 and turn == 2:
            capsule.terminate()
        capsule.apply_changes("m")
        capsule.download("/src", scratch / f"seen{turn}")
        assert tree_of(folder) == tree_of(direct) == tree_of(scratch / f"seen{turn}")
    assert {path.lstat().st_uid for path in folder.rglob("*")} <= {folder.stat().st_uid}
    assert listed(capsule) == []


RENAMES = [
    "mv a old; mkdir a; echo new >a/g", "mv a old; mv c a", "mv a t; mv c a; mv t c", "mv a/b c/b; mv c z; mv a c",
    "mv a z; mv z a", "mv a/b t; rm -r a; mkdir a; mv t a/b",
    "mv a $'\\377'; chmod 750 $'\\377'/b", "mkdir new; mv a new; mv new/a/b b; mv c/three b",
]  # fmt: skip


@pytest.mark.parametrize("then", ["nothing", "terminate", "unmount"])
@pytest.mark.parametrize("script", RENAMES)
def test_renamed_folders_are_right_on_both_sides(client, folder, scratch, script, then):
    direct, capsule = shutil.copytree(folder, scratch / "direct"), on_a_copy(client, folder)
    out(capsule, script)
    subprocess.run(["bash", "-c", script], cwd=direct, check=True, umask=0o022)
    {"nothing": lambda: None, "terminate": capsule.terminate, "unmount": lambda: capsule.unmount("m")}[then]()
    capsule.apply_changes("m")
    assert tree_of(folder) == tree_of(direct)
    if then != "unmount":
        capsule.download("/src", scratch / "seen")
        assert tree_of(scratch / "seen") == tree_of(direct) and listed(capsule) == []
    if then == "nothing":
        assert out(capsule, "chmod -R u+w .; rm -r ./*; ls -A") == ""
        capsule.apply_changes("m")
        assert tree_of(folder) == {}


@needs_root
def test_a_renamed_folder_is_applied_whoever_owns_its_files(client, folder):
    os.chown(folder / "a/one", USER_ID + 1, USER_ID + 1)
    capsule = on_a_copy(client, folder)
    out(capsule, "mv a z")
    capsule.apply_changes("m")
    assert (folder / "z/one").read_text() == "1" and not (folder / "a").exists()


def test_holes_and_special_files_are_applied_as_they_are(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo x >holes; truncate -s 1G holes; echo y >>holes; rm edit; mkfifo -m 640 edit")
    out(capsule, "mv a z; chmod 555 z/b")
    out(capsule, ["python3", "-c", "import socket; socket.socket(socket.AF_UNIX).bind('socket')"])
    capsule.apply_changes("m")
    found = (folder / "holes").stat()
    assert found.st_size == 2**30 + 2 and found.st_blocks < 10_000 and (folder / "socket").is_socket()
    assert (folder / "edit").stat().st_mode == stat.S_IFIFO | 0o640 and listed(capsule) == []
    assert (folder / "z/b").stat().st_mode == stat.S_IFDIR | 0o555
    (folder / "z/b").chmod(0o755)


def test_the_cli_shows_and_applies_an_unmounted_overlay(daemon, client, folder):
    capsule = on_a_copy(client, folder)
    out(capsule, "echo new >edit")
    capsule.unmount("m")
    assert daemon.cli("diff", capsule.id, "/src").stdout == "M /src/edit (in the unmounted overlay m)\n"
    capsule.mount(Mount("other", host_path=folder, mode="overlay", target="/src"))
    assert all(
        "are: other at /src, m at /src" in daemon.cli("apply", capsule.id, *more).stderr for more in ([], ["/src"])
    )
    capsule.unmount("other")
    assert daemon.cli("apply", capsule.id).stdout == "0 added, 1 modified, 0 deleted\n"


def test_work_goes_on_after_applying_and_setuid_stays_inside(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo 1 >edit; chmod 6755 edit; mv a z")
    applied = capsule.apply_changes("m")
    assert (applied.added, applied.modified, applied.deleted, (folder / "edit").stat().st_mode & 0o7777) == (
        4,
        1,
        4,
        0o755,
    )
    out(capsule, "echo 2 >>edit; echo 2 >>z/b/two; rm z/one")
    capsule.unmount("m")
    capsule.apply_changes("m")
    assert [(folder / name).read_text() for name in ("edit", "z/b/two")] == ["1\n2\n", "22\n"]
    assert not (folder / "z/one").exists()


@pytest.mark.parametrize(
    ("inside", "outside", "named"),
    [
        ("echo mine >edit", "echo theirs >edit", "edit"),
        ("rm edit", "echo theirs >>edit", "edit"),
        ("echo mine >>edit", "rm edit", "edit"),
        ("echo mine >new", "echo theirs >new", "new"),
        ("rm -r a", "echo theirs >a/b/new", "a/b/new"),
        ("echo mine >c/three", "mv c old; mv a c; cp -p c/one c/three", "c/three"),
        ("echo mine >a/b/two", "mv a old; mv v2 a; touch a/more", "a/b/two"),
        ("echo mine >>a/one", "mv a moved", ": a;"),
        ("echo mine >a/new", "rm -r a", ": a;"),
        ("sed -i s/old/mine/ edit", "rm edit", "edit"),
        ("sed -i s/old/mine/ edit", "mv edit renamed", "edit"),
    ],
)
def test_a_conflict_writes_nothing(any_client, folder, inside, outside, named):
    make_tree(folder, {"v2/b/two": "their only copy"}, USER_ID)
    capsule = on_a_copy(any_client, folder)
    out(capsule, f"{inside}; touch 0-first")
    subprocess.run(outside, shell=True, cwd=folder, check=True)
    before = tree_of(folder)
    with pytest.raises(Conflict, match=named):
        capsule.apply_changes("m")
    assert tree_of(folder) == before


def test_other_changes_on_the_host_are_kept(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo mine >a/one; echo mine >a/new")
    (folder / "a/b/two").write_text("theirs")
    (folder / "a/theirs").touch()
    capsule.apply_changes("m")
    assert [(folder / "a" / name).read_text() for name in ("one", "new", "b/two", "theirs")] == [
        "mine\n",
        "mine\n",
        "theirs",
        "",
    ]


def test_what_the_host_adds_to_an_applied_folder_is_no_change(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "mkdir new; touch new/mine new/brief; rm gone")
    capsule.apply_changes("m")
    make_tree(folder, {"new/theirs": "", "new/cache/file": ""})
    out(capsule, "rm new/brief; echo back >gone")
    assert listed(capsule) == ["a gone", "d new/brief"]
    capsule.apply_changes("m")
    assert sorted(path.name for path in (folder / "new").iterdir()) == ["cache", "mine", "theirs"]


@pytest.mark.parametrize("outside", ["echo theirs >edit", "rm edit", "echo theirs >gone", "rm new/f; mkdir new/f"])
def test_what_the_host_does_to_an_applied_file_is_no_change(any_client, folder, outside):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo mine >edit; rm gone; mkdir new; touch new/f")
    capsule.apply_changes("m")
    subprocess.run(outside, shell=True, cwd=folder, check=True)
    before = tree_of(folder)
    out(capsule, "touch more")
    assert listed(capsule) == listed(*capsule.fork()) == ["a more"] and capsule.apply_changes("m").added == 1
    (folder / "more").unlink()
    assert tree_of(folder) == before
    out(capsule, "echo again | tee edit gone new/f")
    with pytest.raises(Conflict):
        capsule.apply_changes("m")


def test_a_like_file_that_takes_an_applied_ones_place_is_a_change(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "mkdir p q; echo 5 >p/x; echo 6 >q/x")
    capsule.apply_changes("m")
    (folder / "p/x").touch()
    out(capsule, "rm -r p; mv q p")
    capsule.apply_changes("m")
    assert (folder / "p/x").read_text() == "6\n"


def test_the_hosts_mode_of_a_folder_is_kept(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "touch a/mine c/mine")
    subprocess.run("chmod 700 a c; touch a/theirs c/theirs", shell=True, cwd=folder, check=True)
    assert listed(capsule) == ["a a/mine", "a c/mine"] and capsule.apply_changes("m").added == 2
    assert stat.S_IMODE((folder / "a").stat().st_mode) == 0o700
    out(capsule, "chmod 770 c")
    with pytest.raises(Conflict, match=": c;"):
        capsule.apply_changes("m")
    for mode in (0o700, 0o755):
        out(capsule, f"chmod {mode:o} c")
        capsule.apply_changes("m")
        assert stat.S_IMODE((folder / "c").stat().st_mode) == mode


def test_a_folder_of_the_hosts_in_place_of_an_applied_file_is_kept(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "rm -r a; touch a")
    capsule.apply_changes("m")
    out(capsule, "rm a")
    subprocess.run("rm a; mkdir a", shell=True, cwd=folder, check=True)
    with pytest.raises(Conflict, match=": a;"):
        capsule.apply_changes("m")


def test_a_conflict_is_over_once_the_copies_are_equal(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo merged >edit")
    (folder / "edit").write_text("merged\n")
    capsule.apply_changes("m")
    out(capsule, "echo more >>edit")
    assert capsule.apply_changes("m").modified == 1 and (folder / "edit").read_text() == "merged\nmore\n"


@pytest.mark.parametrize("meanwhile", ["true", "touch new"])
def test_an_applied_folder_that_is_moved_away_and_back_is_applied_whole(any_client, folder, meanwhile):
    capsule = on_a_copy(any_client, folder)
    for step in (
        "mkdir -p new/deep; echo x | tee new/f new/deep/f",
        f"mv new away; {meanwhile}",
        "rm -f new; mv away new",
    ):
        out(capsule, step)
        capsule.apply_changes("m")
    assert (folder / "new/f").read_text() == (folder / "new/deep/f").read_text() == "x\n"


def test_a_large_folder_and_a_fork_have_their_conflicts_too(client, folder):
    make_tree(folder, {f"many/{n // 5}/{n}": "x" for n in range(5000)}, USER_ID)
    (fork,) = on_a_copy(client, folder).fork()
    out(fork, "sed -i s/x/y/ many/999/4999")
    (folder / "many/999/4999").unlink()
    with pytest.raises(Conflict, match="many/999/4999"):
        fork.apply_changes("m")


def test_applying_keeps_times_and_attributes(any_client, folder):
    os.setxattr(folder / "edit", "user.note", b"kept")
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo new >edit; touch -d @1000 built")
    capsule.apply_changes("m")
    assert ((folder / "built").stat().st_mtime, os.getxattr(folder / "edit", "user.note")) == (1000, b"kept")


def test_a_name_is_not_reused_over_unapplied_changes(any_client, folder):
    capsule, again = on_a_copy(any_client, folder), Mount("m", host_path=folder, mode="overlay")
    out(capsule, "echo new >edit")
    capsule.unmount("m")
    with pytest.raises(OperationFailed, match="still has changes"):
        capsule.mount(again)
    capsule.apply_changes("m")
    assert (folder / "edit").read_text() == "new\n"
    for _ in range(2):
        capsule.mount(again)
        capsule.unmount("m")


def test_an_applied_overlay_gives_its_space_back(client, folder, feature):
    feature("diskLimit")
    capsule = client.start(limits=Limits(disk_bytes=32 * 2**20))
    for name in "xyz":
        capsule.mount(Mount("m", host_path=folder, mode="overlay"))
        out(capsule, f"head -c 15M /dev/zero >/mnt/m/{name}")
        capsule.unmount("m")
        assert capsule.apply_changes("m").added == 1


@needs_root
@pytest.mark.parametrize("inside", ["rm -r a", "echo mine >a/b/out", "rmdir a/b"])
def test_applying_never_reaches_into_a_mount_on_the_host(scratch, folder, inside):
    (folder / "a/b/two").unlink()
    other = make_tree(scratch / "other", {"out": "theirs"}, USER_ID)
    with daemon_after(f"mount --bind {other} {folder}/a/b", scratch) as daemon, daemon.client() as client:
        capsule = on_a_copy(client, folder)
        out(capsule, inside)
        assert {"d a/b/out", "m a/b/out"}.isdisjoint(listed(capsule))
        with pytest.raises(Conflict, match="mounted"):
            capsule.apply_changes("m")
    assert (other / "out").read_text() == "theirs" and (folder / "a/one").exists()


def test_the_cli_keeps_a_capsule_whose_overlay_changed(daemon, client, folder):
    assert daemon.cli("run", "-v", f"{folder}:/src:overlay", "ls", "/src").stderr == "" and client.capsules() == []
    said = daemon.cli("run", "-v", f"{folder}:/src:overlay", "-w", "/src", "-c", "echo new >edit; rm gone").stderr
    id = client.capsules()[0].id[:8]
    assert f"capsule apply {id} folder" in said
    assert daemon.cli("diff", id, "/src").stdout == "M /src/edit\nD /src/gone\n"
    assert "+++ b/edit\n@@ -1 +1 @@\n-old\n+new\n" in daemon.cli("diff", "--patch", id).stdout
    assert daemon.cli("apply", id).stdout == "0 added, 1 modified, 1 deleted\n"


def test_a_patch_shows_a_last_newline_and_goes_on_past_an_odd_name(daemon, client, folder):
    capsule = on_a_copy(client, folder)
    out(capsule, "printf old >edit; touch $'b\\377'")
    shown = daemon.cli("diff", "--patch", capsule.id).stdout
    assert shown.startswith(r'diff --git "a/b\377" "b/b\377"') and shown.endswith(
        "-old\n+old\n\\ No newline at end of file\n"
    )


def test_a_file_that_the_host_has_open_for_writing_is_left_and_named(any_client, folder):
    capsule = on_a_copy(any_client, folder)
    out(capsule, "echo mine | tee edit new")
    with (folder / "edit").open("a") as file:
        with pytest.raises(Conflict, match=r"open for writing: edit\. All else was written"):
            capsule.apply_changes("m")
        assert (folder / "new").exists() and listed(capsule) == ["m edit"]
        file.write("theirs\n")
    assert (folder / "edit").read_text() == "old\ntheirs\n"


@needs_root
def test_an_apply_that_fills_the_hosts_disk_leaves_it_tidy(scratch):
    (folder := scratch / "small").mkdir()
    setup = f"mount -t tmpfs -o size=8m,uid={USER_ID},gid={USER_ID} x {folder}"
    with daemon_after(setup, scratch) as daemon, daemon.client() as client:
        capsule, seen = on_a_copy(client, folder), Path(f"/proc/{daemon.process.pid}/root{folder}")
        out(capsule, "mkdir -m 775 a; echo x >a/f; head -c 9M /dev/zero >big")
        with pytest.raises(FileError, match="big: No space left"):
            capsule.apply_changes("m")
        assert tree_of(seen) == {"a": (0o40775, None), "a/f": (0o100644, b"x\n")}


def test_holes_are_never_read_or_filled(any_client, folder, scratch):
    """Reading these would take far longer than a test may."""
    capsule = on_a_copy(any_client, folder)
    out(capsule, "for f in holes /tmp/moved; do echo a >$f; truncate -s 4T $f; echo b >>$f; done")
    capsule.move("/tmp/moved", "moved")
    capsule.apply_changes("m")
    assert listed(capsule) == []
    out(capsule, "echo c | dd of=holes bs=1 seek=1T conv=notrunc")
    assert listed(capsule) == ["m holes"]
    out(capsule, "truncate -s 100G moved; echo d >>moved")
    capsule.download("moved", scratch / "back")
    assert [(path.stat().st_size, path.stat().st_blocks < 10_000) for path in (folder / "moved", scratch / "back")] == [
        (4 * 2**40 + 2, True),
        (100 * 2**30 + 2, True),
    ]


def test_a_helper_stops_when_its_caller_has_gone(own_daemon, folder):
    def helpers():
        return [child for child in own_daemon.launcher().children() if is_alive(child) and "helper" in child.name()]

    with own_daemon.client() as client:
        capsule = on_a_copy(client, folder)
        out(capsule, "touch new")
        (marker,) = own_daemon.state.glob("layers/*/flushed")
        eventually(lambda: marker.read_bytes().startswith(b"flushed") and not helpers())
        # A helper that opens this pipe waits, as it would for a slow disk.
        flushed = marker.rename(marker.with_name("aside"))
        os.mkfifo(marker)
        try:
            for method in ("capsuleRuns.diff", "capsuleRuns.applyChanges"):
                with own_daemon.raw() as raw:
                    raw.send(method, capsuleId=capsule.id, mountName="m")
                    (helper,) = eventually(helpers)
                eventually(lambda helper=helper: not is_alive(helper))
        finally:
            # The helper that tidies up after an apply may be waiting there now.
            with open(marker, "r+b", buffering=0) as pipe:
                pipe.write(flushed.read_bytes())
                flushed.rename(marker)
        assert not (folder / "new").exists() and out(capsule, "echo thawed") == "thawed\n"


def test_retention_spares_unapplied_work(folder):
    with running_daemon(config='retention.capsules = "00:00:00.2"') as daemon, daemon.client() as client:
        daemon.cli("run", "--name", "kept", "-v", f"{folder}:/src:overlay", "-c", "echo new >/src/edit")
        on_a_copy(client, folder).terminate()
        eventually(lambda: [capsule.name for capsule in client.capsules()] == ["kept"])
        assert daemon.cli("apply", "kept").stdout == "0 added, 1 modified, 0 deleted\n"
        eventually(lambda: client.capsules() == [])
