"""Applies, copies and writes that are cut short at random points, while the host edits. INTERRUPTIONS sets how many."""

import contextlib
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from capsule_client import CapsuleError, Conflict, Mount
from support import BIN, USER_ID, eventually, is_alive, make_tree, out, running_daemon, tree_of

RUNS = int(os.environ.get("INTERRUPTIONS", "36"))
FILES = {f"{kind}/{n}": "old\n" for kind in ("edited", "removed", "to-file", "kept") for n in range(12)}
FILES |= {f"to-folder{n}": "old\n" for n in range(6)}
CHANGES = """
touch 0-first
for n in $(seq 0 11); do echo new >edited/$n; mkdir -p new/$n/deep; echo new >new/$n/deep/f; ln -s f new/$n/link; done
for n in $(seq 0 5); do rm to-folder$n; mkdir to-folder$n; echo new >to-folder$n/f; done
rm -r removed to-file; echo new >to-file; head -c 3M /dev/zero >large
chmod 555 new/3 new/4/deep; chmod 775 new/5; chmod 750 kept; chmod 640 edited/2
"""
HOSTS_PLACES = [*(f"{kind}/{n}" for kind in ("edited", "removed", "to-file") for n in range(14)), "large", "to-folder3"]


@pytest.fixture(scope="module")
def daemon():
    with running_daemon() as daemon:
        daemon.errors_expected = True
        yield daemon


def kill_helpers(daemon):
    helpers = []
    for child in daemon.launcher().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "capsuled-helper":
                helpers.append(child)
                child.kill()
    return helpers


def interrupt(daemon, chance, has_begun, work):
    """Start some work, and kill its helper or the daemon too a random while after it has begun."""
    with ThreadPoolExecutor(1) as pool, daemon.client(reconnect_seconds=0) as client:
        working = pool.submit(work, client)
        while not (working.done() or has_begun()):
            time.sleep(0.0002)
        time.sleep(chance.random() ** 2 * 0.03)
        helpers = kill_helpers(daemon)
        if chance.random() < 0.2:
            daemon.crash()
        failure = working.exception()
    assert failure is None or isinstance(failure, CapsuleError | ConnectionError)
    eventually(lambda: not any(map(is_alive, helpers)))
    if daemon.process.poll() is not None:
        daemon.start()


def interrupt_cli(daemon, chance, has_begun, *words):
    with subprocess.Popen([BIN / "capsule", "-H", daemon.socket, *words], stdout=-3, stderr=-3) as cli:
        while cli.poll() is None and not has_begun():
            time.sleep(0.0002)
        time.sleep(chance.random() ** 2 * 0.03)
        cli.send_signal(chance.choice([2, 9]))


class Editor(threading.Thread):
    """Writes on the host as programs do, and remembers the lines that each file must still have."""

    def __init__(self, folder, chance):
        super().__init__()
        self.folder, self.chance = folder, chance
        self.stop = threading.Event()
        self.lines = {}

    def run(self):
        while not (self.stop.is_set() or (self.folder / "0-first").exists()):
            time.sleep(0.0002)
        for number in range(1000):
            if self.stop.wait(self.chance.random() * 0.002):
                return
            name, line = self.chance.choice(HOSTS_PLACES), f"host {number}\n"
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self.write(name, line, self.chance.choice(["a", "w", "save", "slowly"]))

    def write(self, name, line, how):
        path = self.folder / name
        if how == "save":
            (self.folder / "saving").write_text(line)
            (self.folder / "saving").rename(path)
        else:
            with path.open("w" if how == "w" else "a") as file:
                time.sleep(0.003 * (how == "slowly"))
                file.write(line)
        self.lines[name] = [line] if how in ("w", "save") else [*self.lines.get(name, []), line]


def overlay_with_changes(client, folder):
    make_tree(folder, FILES, USER_ID)
    capsule = client.start(mounts=[Mount("m", host_path=folder, mode="overlay", target="/src")], directory="/src")
    out(capsule, CHANGES)
    return capsule


def cut_an_apply(daemon, chance, capsule, folder):
    has_begun = (folder / "0-first").exists
    if chance.random() < 0.2:
        interrupt_cli(daemon, chance, has_begun, "apply", capsule.id, "m")
    else:
        interrupt(daemon, chance, has_begun, lambda client: client.capsule(capsule.id).apply_changes("m"))


def changed_tree(folder):
    make_tree(folder, FILES)
    subprocess.run(["bash", "-ec", CHANGES], cwd=folder, check=True, umask=0o022)
    return folder


def quiet_apply(daemon, client, chance, scratch):
    folder = scratch / "folder"
    capsule = overlay_with_changes(client, folder)
    cut_an_apply(daemon, chance, capsule, folder)
    capsule.apply_changes("m")
    assert tree_of(folder) == tree_of(changed_tree(scratch / "direct")) and capsule.diff("/src") == []
    # What was applied counts as agreed, so none of this conflicts.
    for step in ("chmod -R u+w .", "echo again | tee edited/* to-folder*/f to-file; mkdir removed; rm -r new/*/deep"):
        out(capsule, step)
        capsule.apply_changes("m")
    capsule.download("/src", scratch / "seen")
    assert tree_of(folder) == tree_of(scratch / "seen") and not list(folder.glob("new/*/deep"))


def apply_beside_an_editor(daemon, client, chance, scratch):
    folder = scratch / "folder"
    capsule, editor = overlay_with_changes(client, folder), Editor(folder, random.Random(chance.random()))
    editor.start()
    try:
        if chance.random() < 0.6:
            cut_an_apply(daemon, chance, capsule, folder)
        with contextlib.suppress(Conflict):
            capsule.apply_changes("m")
    finally:
        editor.stop.set()
        editor.join()
    with contextlib.suppress(Conflict):
        capsule.apply_changes("m")
    assert not list(folder.rglob(".capsuled-*"))
    kept = "".join(content.decode() for _, content in tree_of(folder).values() if isinstance(content, bytes))
    assert [(name, line) for name, lines in editor.lines.items() for line in lines if line not in kept] == []


def copy(daemon, client, chance, scratch):
    source, onto_old, inwards = changed_tree(scratch / "source"), chance.random() < 0.5, chance.random() < 0.5
    # Both ends are host folders, so that the test can see them.
    share = make_tree(scratch / "share", {f"{side}/edited/{n}": "old\n" for side in ("a", "b") for n in range(12)})
    if not onto_old:
        shutil.rmtree(share / "a"), shutil.rmtree(share / "b")
    make_tree(share, {}, USER_ID)
    capsule = client.start(mounts=[Mount("m", host_path=share, mode="readWrite")], directory="/mnt/m")
    capsule.upload(source, "/tmp/source")
    ending, before = "/." * onto_old, tree_of(share)

    def words(name):
        return (f"{source}{ending}", name) if inwards else (f"/tmp/source{ending}", share / name)

    def work(client, name="a"):
        handle = client.capsule(capsule.id)
        (handle.upload if inwards else handle.download)(*words(name))

    def has_begun():
        return len(os.listdir(share / "a") if onto_old else os.listdir(share)) > onto_old

    if chance.random() < 0.4:
        first, second = words("a")
        pair = (first, f"{capsule.id}:{second}") if inwards else (f"{capsule.id}:{first}", second)
        interrupt_cli(daemon, chance, has_begun, "cp", *pair)
    else:
        interrupt(daemon, chance, has_begun, work)
    for name in before.keys() - {"a", "b", "a/edited", "b/edited"}:
        assert (share / name).read_text() in ("old\n", "new\n")
    if onto_old or not (share / "a").exists():
        work(client)
    work(client, "b")
    # The helper of an interrupted upload may still be clearing up.
    eventually(lambda: not list(share.rglob(".capsuled-*")))
    assert tree_of(share / "a") == tree_of(share / "b")


def write(daemon, client, chance, scratch):
    old, new = b"o" * 5_000_000, b"n" * chance.choice([4_000_000, 30_000_000])
    share = make_tree(scratch / "share", {"f": old.decode()}, USER_ID)
    (share / "f").chmod(0o640)
    capsule = client.start(mounts=[Mount("m", host_path=share, mode="readWrite")], directory="/mnt/m")

    def work(client):
        client.capsule(capsule.id).write_file("f", new)

    interrupt(daemon, chance, lambda: len(os.listdir(share)) > 1, work)
    assert (share / "f").read_bytes() in (old, new)
    work(client)
    assert tree_of(share) == {"f": (0o100640, new)}


@pytest.mark.parametrize("seed", range(RUNS))
def test_nothing_is_lost_and_a_repeat_ends_as_an_undisturbed_run(daemon, scratch, seed):
    run = [quiet_apply, apply_beside_an_editor, copy, apply_beside_an_editor, copy, write][seed % 6]
    try:
        with daemon.client() as client:
            run(daemon, client, random.Random(seed), scratch)
    finally:
        daemon.clear()
        subprocess.run(["chmod", "-R", "u+w", scratch], check=True)
