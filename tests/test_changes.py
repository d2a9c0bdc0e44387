import random
import shutil
import subprocess

import pytest

from capsule_client import Conflict, Mount
from capsule_client.wire.files import Diff
from support import USER_ID, make_tree, out, tree_of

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
]  # fmt: skip
PATHS = ["edit", "gone", "a", "a/b", "a/one", "a/b/two", "c", "c/a", "new", "new/b", "c/three"]


@pytest.mark.parametrize("seed", range(12))
def test_applying_gives_what_the_same_steps_give_on_the_host(any_client, folder, scratch, seed):
    chance, direct = random.Random(seed), shutil.copytree(folder, scratch / "direct")
    capsule = on_a_copy(any_client, folder)
    steps = [chance.choice(STEPS).format(p=chance.choice(PATHS), q=chance.choice(PATHS)) for _ in range(14)]
    script = "\n".join(f"N={n}; {step}" for n, step in enumerate(steps))
    capsule.run(script)
    subprocess.run(["bash", "-c", script], cwd=direct, capture_output=True, umask=0o022)
    if seed % 2:
        capsule.terminate()
    capsule.apply_changes("m")
    assert tree_of(folder) == tree_of(direct)
    assert {path.lstat().st_uid for path in folder.rglob("*")} <= {folder.stat().st_uid}
    assert listed(capsule) == []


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
        ("echo mine >c/three", "mv c old; mv a c; cp -p old/three c", "c/three"),
    ],
)
def test_a_conflict_writes_nothing(any_client, folder, inside, outside, named):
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


def test_the_cli_keeps_a_capsule_whose_overlay_changed(daemon, client, folder):
    assert daemon.cli("run", "-v", f"{folder}:/src:overlay", "ls", "/src").stderr == "" and client.capsules() == []
    said = daemon.cli("run", "-v", f"{folder}:/src:overlay", "-w", "/src", "-c", "echo new >edit; rm gone").stderr
    id = client.capsules()[0].id[:8]
    assert f"capsule apply {id} folder" in said
    assert daemon.cli("diff", id, "/src").stdout == "M /src/edit\nD /src/gone\n"
    assert "+++ b/edit\n@@ -1 +1 @@\n-old\n+new\n" in daemon.cli("diff", "--patch", id).stdout
    assert daemon.cli("apply", id).stdout == "0 added, 1 modified, 1 deleted\n"
