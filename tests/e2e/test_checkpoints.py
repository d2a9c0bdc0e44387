"""Checkpoints, and going back to them."""

import contextlib
import random
import sqlite3
import threading

import pytest

from capsule_client import Conflict, Limits, Mount, NotFound, SecretMount, Service
from capsule_client.wire.changes import Diff
from support import USER_ID, eventually, make_tree, marker, out, processes

TREE = (
    "find . /mnt -mindepth 1 ! -type d -printf '%p %y %m %u %n %l %T@\\n' -o -printf '%p %m\\n' | sort;"
    "find . /mnt -type f | sort | xargs -r md5sum"
)


def stored_files(daemon):
    return len(list(daemon.state.glob("capsules/*/checkpoints/[fh]*")))


def test_all_of_a_capsule_goes_back_and_the_rest_stays(any_client, scratch):
    folder, mark = make_tree(scratch / "folder", {"f": "host\n"}, USER_ID), marker()
    mounts = [
        Mount("shared", host_path=folder, mode="overlay"),
        Mount("own", host_path=folder, mode="overlay", own_copy=True),
        Mount("volume", volume="checkpointed"),
    ]
    any_client.set_secret("s", "hunter2-hunter2")
    capsule = any_client.start(name="box", mounts=mounts, secret_mounts=[SecretMount("s", "s", variable="S")])
    address = capsule.forward_port(80)
    capsule.run("echo one | tee f /mnt/{shared,own,volume}/f; V=one", shell="main", check=True)
    capsule.checkpoint("one")
    capsule.run(f"rm f /mnt/*/f; touch later; V=two; sleep {mark} >/dev/null &", shell="main", check=True)
    capsule.restore("one")
    assert out(capsule, "ls . /mnt/volume; cat /mnt/*/f; echo $V $S", shell="main").split() == (
        ".: f /mnt/volume: one one one ***".split()
    )
    assert not processes("sleep", mark)
    assert (len(any_client.capsule("box").history()), capsule.get().ports[0].host_port) == (3, address.port)
    assert [each.path for each in capsule.review_changes("own").changes] == ["/mnt/own/f"]
    capsule.apply_changes("shared")
    assert (folder / "f").read_text() == "one\n"
    capsule.delete()
    any_client.delete_secret("s")
    any_client.delete_volume("checkpointed")


def test_users_and_system_files_go_back_also_on_a_limited_disk(client, feature):
    feature("diskLimit")
    capsule = client.start(limits=Limits(disk_bytes=2**26))
    capsule.checkpoint("clean")
    capsule.add_user("added")
    capsule.run("mv /usr/share/doc /usr/share/moved; rm /usr/bin/yes", user="root", check=True)
    capsule.checkpoint("changed")
    look = "id -un added; ls -d /usr/share/{doc,moved} /usr/bin/yes; true"
    for name, users, seen in (
        ("clean", [], "/usr/bin/yes /usr/share/doc"),
        ("changed", ["added"], "added /usr/share/moved"),
    ):
        (fork,) = capsule.fork(checkpoint=name)
        capsule.restore(name)
        for each in (capsule, fork):
            assert (each.get().created_users, out(each, look).split()) == (users, seen.split())


def test_checkpoints_are_listed_compared_forked_and_deleted(daemon, client, scratch):
    folder = make_tree(scratch / "folder", {"f": "host\n", "g": ""}, USER_ID)
    capsule = client.start(mounts=[Mount("m", host_path=folder, mode="overlay")], directory="/w")
    capsule.run("head -c 1000000 /dev/urandom >large; echo 1 >small; touch gone; V=one", shell="s")
    first = capsule.checkpoint("z")
    capsule.run("echo 2 >small; rm gone /mnt/m/g; V=two", shell="s")
    assert first.copied_bytes >= 1_000_000 > capsule.checkpoint("a").copied_bytes
    capsule.run("touch new")
    assert [each.name for each in capsule.checkpoints()] == ["z", "a"]
    changes = {(each.change, each.path) for each in capsule.diff(since="z", until="a")}
    assert changes == {("modified", "/w/small"), ("deleted", "/w/gone"), ("deleted", "/mnt/m/g")}
    assert [each.path for each in capsule.diff(since="a")] == ["/w/new"]
    (fork,) = capsule.fork(checkpoint="z")
    assert out(fork, "ls /mnt/m; cat small; echo 3 >small; echo $V", shell="s").split() == ["f", "g", "1", "one"]
    with pytest.raises(Conflict, match="has a checkpoint 'a'"):
        capsule.checkpoint("a")
    capsule.restore("z")
    before = stored_files(daemon)
    capsule.delete_checkpoint("a")
    assert out(capsule, "cat small") == "1\n"
    assert stored_files(daemon) < before
    with pytest.raises(NotFound, match="no checkpoint 'a'"):
        capsule.restore("a")


MAPPER = """
import mmap, os, sys
with open("mapped", "w+b") as file:
    file.write(b"-")
    file.flush()
    page = mmap.mmap(file.fileno(), 1)
for line in sys.stdin:
    page[:] = line[0].encode()
    print("wrote", line, flush=True)
"""


def test_what_is_written_through_a_mapping_is_recorded(any_capsule):
    mapper = any_capsule.spawn(["python3", "-c", MAPPER], input=True)
    for name in "abc":
        mapper.write(f"{name}\n")
        mapper.expect(f"wrote {name}")
        any_capsule.checkpoint(name)
    for name in "bac":
        any_capsule.restore(name)
        assert any_capsule.read_file("mapped") == name.encode()


@pytest.mark.parametrize("disk", [None, 2**26])
def test_a_fork_of_a_checkpoint_has_the_links_that_were_made_and_no_others(client, feature, disk):
    if disk:
        feature("diskLimit")
    capsule = client.start(limits=Limits(disk_bytes=disk))
    capsule.run("touch alone one; ln one two")
    capsule.checkpoint("linked")
    assert out(capsule.fork(checkpoint="linked")[0], "stat -c %h alone one") == "1\n2\n"


def test_an_ended_capsule_and_a_service_start_again(client):
    capsule = client.start(service=Service(["sh", "-c", "echo x >>runs; exec sleep 600"]), variables={"V": "kept"})
    capsule.run("until [ -s runs ]; do :; done")
    capsule.checkpoint("one")
    for end in (lambda: None, capsule.kill):
        end()
        capsule.restore("one")
        assert out(capsule, "until [ $(wc -l <runs) = 2 ]; do :; done; echo $V") == "kept\n"


def test_one_that_may_not_have_reached_the_disk_is_refused_after_a_power_cut(own_daemon):
    with own_daemon.client() as client:
        capsule = client.start()
        capsule.checkpoint("fresh")
        own_daemon.crash()
        with contextlib.closing(sqlite3.connect(own_daemon.state / "capsuled.db")) as store, store:
            edit = "CAST(json_set(CAST(record AS TEXT), '$.unflushed_in', 'another boot') AS BLOB)"
            store.execute(f"UPDATE named SET record = {edit} WHERE name = 'fresh'")
        own_daemon.start()
        with pytest.raises(Conflict, match="may be damaged"):
            capsule.restore("fresh")
        capsule.delete_checkpoint("fresh")


def test_a_random_walk_with_kills_always_finds_the_tree_that_it_recorded(own_daemon, scratch):
    chance, recorded = random.Random(20), {}
    folder = make_tree(scratch / "folder", {"a/a": "host", "b": "host"}, USER_ID)
    forms = "echo {n} >{0}|echo {n} >>{0}|mkdir -p {0}|rm -rf {0}|mv {0} {1}|ln {0} {1}|ln -s {1} {0}|chmod 750 {0}"

    def path():
        return chance.choice(["", "/mnt/m/"]) + "/".join(chance.choices("abc", k=chance.randint(1, 2)))

    with own_daemon.client() as client:
        capsule = client.start(mounts=[Mount("m", host_path=folder, mode="overlay")])
        for step in range(48):
            changes = (chance.choice(forms.split("|")).format(path(), path(), n=step) for _ in range(8))
            capsule.run(";".join(changes))
            is_restore, tree = recorded and chance.random() < 0.5, out(capsule, TREE)
            killer = threading.Timer(chance.random() * 0.02, own_daemon.restart if step % 8 == 7 else lambda: None)
            killer.start()
            if is_restore:
                capsule.restore(name := chance.choice(list(recorded)))
                tree = recorded[name]
            else:
                recorded[capsule.checkpoint(f"c{step}").name] = tree
            killer.join()
            assert out(capsule, TREE) == tree, step
            if step % 10 == 9 and len(recorded) > 1:
                capsule.delete_checkpoint(name := chance.choice(list(recorded)))
                del recorded[name]
        capsule.delete()
        eventually(lambda: not stored_files(own_daemon))


def test_a_restore_undoes_a_filled_disk(client, feature):
    feature("diskLimit")
    capsule = client.start(limits=Limits(disk_bytes=2**25))
    capsule.run("mkdir a z; head -c 8000000 /dev/urandom >a/large", check=True)
    capsule.checkpoint("one")
    capsule.run("rm a/large; cat /dev/urandom >z/fill")
    capsule.restore("one")
    assert out(capsule, "ls z; wc -c <a/large") == "8000000\n"


def test_a_refused_restore_changes_nothing(client):
    capsule = client.start(name="box")
    capsule.checkpoint("empty")
    capsule.write_file("work", "kept")
    capsule.kill()
    client.start(name="box")
    with pytest.raises(Conflict, match="already named"):
        capsule.restore("empty")
    assert capsule.read_file("work") == b"kept"


def test_comparing_with_the_present_keeps_no_old_copies(daemon, capsule):
    capsule.checkpoint("empty")
    for number in range(5):
        capsule.write_file("f", str(number))
        assert [each.change for each in capsule.diff(since="empty")] == ["added"]
    assert stored_files(daemon) == 0


def test_a_comparison_has_the_same_changes_in_any_size_of_page(daemon, client, capsule):
    capsule.checkpoint("empty")
    capsule.run("touch $(seq 5)")
    seen, after = [], None
    while (page := client.call(Diff(capsule.id, since="empty", limit=2, after=after))).next:
        seen, after = seen + page.items, page.next
    assert seen + page.items == capsule.diff(since="empty") and len(seen) == 4
    assert not list(daemon.state.glob("capsules/*/compared"))
