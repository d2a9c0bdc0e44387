import os
import random
import uuid

import pytest

from archives import busybox
from capsule_client import CapsuleEnded, Conflict, Mount, Policy, SecretMount
from capsule_client.wire.images import Fork
from support import USER_ID, eventually, make_tree, out

LISTING = "find . -printf '%p %y %m %U %l\\n' | sort; find . -type f | sort | xargs -r cat"


def test_a_snapshot_has_files_and_users_but_no_variable_mount_or_secret(any_daemon, any_client):
    any_client.set_secret("s", "never-in-a-snapshot")
    options = {"variables": {"OWN": "1"}, "mounts": [Mount("v", "snap")], "secret_mounts": [SecretMount("s", "s")]}
    capsule = any_client.start(directory="/srv/task", **options)
    any_client.delete_secret("s")
    out(capsule, "echo 1 >f; ln f hard; truncate -s 50G sparse; mkfifo fifo; touch /mnt/v/x; touch -d @1000 f")
    image = capsule.snapshot("task")
    out(capsule, "echo 2 >f")
    capsule.delete()
    copy = any_client.start(image="task")
    assert out(copy, "pwd; cat f; stat -c '%h %Y' f; ls . /mnt; echo ${OWN-unset}").split() == [
        *("/srv/task", "1", "2", "1000", ".:", "f", "fifo", "hard", "sparse", "/mnt:", "unset")
    ]
    assert image.size_bytes < 10_000 and copy.diff() == []


def test_equal_snapshots_share_a_layer_and_an_ended_capsule_can_be_snapshotted(daemon, client, capsule):
    out(capsule, "echo x >f")
    first = capsule.snapshot("first")
    count = len(os.listdir(daemon.state / "layers"))
    capsule.terminate()
    assert capsule.snapshot("second").digest == first.digest
    eventually(lambda: len(os.listdir(daemon.state / "layers")) <= count)
    with pytest.raises(Conflict):
        capsule.snapshot("first")
    with pytest.raises(CapsuleEnded):
        capsule.fork()


STEPS = [
    "echo $N >{p}",
    "rm -rf {p}",
    "mkdir -p {p}",
    "mkdir -p {p}",
    "mv -T {p} {q}",
    "mv -T {p} {q}",
    "chmod 750 {p}",
    "ln -s $N {p}",
]
PATHS = ["a", "b", "a/a", "a/b", "b/a", "a/a/a", "a/b/c", "b/a/b"]


def test_a_long_chain_of_random_changes_keeps_every_state(any_client):
    chance, capsule, states = random.Random(1), any_client.start(), []
    for link in range(50):
        steps = (chance.choice(STEPS).format(p=chance.choice(PATHS), q=chance.choice(PATHS)) for _ in range(5))
        capsule.run(f"N={link}; " + "; ".join(steps))
        states.append(out(capsule, LISTING))
        capsule.snapshot(f"link-{link}")
        capsule.delete()
        if link % 2:
            any_client.delete_image(f"link-{link - 1}")
        capsule = any_client.start(image=f"link-{link}")
        assert out(capsule, LISTING) == states[-1]
    assert out(any_client.start(image="link-21"), LISTING) == states[21]


def test_renamed_and_deleted_folders_of_the_image(client, capsule, feature):
    feature("writableHostImage")
    out(
        capsule,
        "mv /usr/share/dpkg /usr/moved; rm -r /etc/skel; mkdir /etc/skel; chmod 4755 /usr/bin/nl",
        elevated=True,
    )
    capsule.add_user("kept")
    probe = "ls -A /usr/moved /etc/skel; ls -d /usr/share/dpkg; stat -c '%a %u' /usr/bin/nl /usr/moved/*; id kept"
    capsule.snapshot("moved")
    copy = client.start(image="moved")
    assert out(copy, probe) == out(capsule, probe) and copy.get().created_users == ["kept"]


def test_a_snapshot_is_of_one_instant_and_the_capsule_runs_on(any_client, any_capsule):
    count = "import itertools, os\nfor n in itertools.count():\n  os.rename(f'{n % 50}/token', f'{(n + 1) % 50}/token')"
    out(any_capsule, "mkdir $(seq 0 49); touch 0/token")
    mover = any_capsule.spawn(["python3", "-c", count])
    for number in range(5):
        any_capsule.snapshot(f"instant-{number}")
        assert out(any_client.start(image=f"instant-{number}"), "ls */token | wc -l") == "1\n"
    eventually(lambda: "R" in out(any_capsule, f"grep State /proc/{mover.wait(0).pid}/status"))


def test_forks_have_its_settings_and_their_own_files(any_client, scratch):
    folder = make_tree(scratch / "f", {"a/file": "host\n", "gone": ""}, USER_ID)
    any_client.set_secret("s", "value")
    parent = any_client.start(
        name="parent",
        labels={"k": "v"},
        variables={"A": "1"},
        policy=Policy(["denied"]),
        mounts=[Mount("m", host_path=folder, mode="overlay")],
        secret_mounts=[SecretMount("s", "s", variable="S")],
    )
    out(parent, "echo parent >f; cd /mnt/m; mv a b; rm gone")
    any_client.delete_secret("s")
    forks = parent.fork(3)
    parent.delete()
    for fork in forks:
        shown = fork.get()
        assert (shown.name, shown.labels, shown.commands, fork.run("denied").status) == (
            None,
            {"k": "v"},
            [],
            "blocked",
        )
        assert (
            out(fork, "echo $A $S /mnt/m/*; cat f /mnt/m/b/file; echo mine | tee f >/mnt/m/b/file")
            == "1 value /mnt/m/b\nparent\nhost\n"
        )
    assert len(any_client.capsules()) == 3
    forks[0].apply_changes("m")
    assert ([path.name for path in folder.iterdir()], (folder / "b/file").read_text()) == (["b"], "mine\n")


def test_a_repeated_fork_makes_them_once(client, capsule):
    call = Fork(capsule.id, 2, str(uuid.uuid4()))
    assert client.call(call) == client.call(call) and len(client.capsules()) == 3
    with pytest.raises(Conflict):
        client.call(Fork(capsule.id, 3, call.id))


def test_the_cli(daemon, scratch):
    (scratch / "root.tar").write_bytes(busybox())
    assert daemon.cli("image", "import", "bare", "root.tar", cwd=scratch).stdout.startswith("sha256:")
    daemon.cli("start", "--image", "bare", "--name", "box")
    daemon.cli("cp", scratch / "root.tar", "box:")
    daemon.cli("snapshot", "box", "saved")
    assert [line.split()[0] for line in daemon.cli("image", "ls").stdout.splitlines()] == ["NAME", "bare", "saved"]
    assert daemon.cli("run", "--image", "saved", "ls").stdout == "root.tar\n"
    assert len(daemon.cli("fork", "-n", "2", "box").stdout.split()) == 2
    assert daemon.cli("image", "rm", "saved").returncode == 0
