"""Later snapshots and forks of one capsule, which store only what has changed."""

import concurrent.futures
import io
import itertools
import random

from archives import busybox
from support import daemon_after, eventually, needs_root, out

# Each file's path, kind, mode and content, and the paths that are links to one file.
FILES = (
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -r grep '';"
    "for f in $(find . -type f -links +1 | sort); do find . -samefile $f | sort | xargs; done"
)


def test_later_snapshots_and_forks_equal_the_capsule_whatever_it_went_through(any_client):
    chance, recorded = random.Random(2), {}
    forms = "echo {n} >>{0}|mkdir -p {0}|mkdir -p {0}|rm -rf {0}|mv -T {0} {1}|mv {0} {1}|ln -s {1} {0}|chmod 750 {0}"
    forms += "|echo {n} >new{n}; ln new{n} {0}/l{n}"

    def path():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    first = any_client.start()
    first.run("mkdir -p {a,b}/{a,b}; echo image | tee {a,b}/c {a,b}/{a,b}/{a,b}", check=True)
    first.snapshot("base")
    capsule = any_client.start(image="base")
    recorded[capsule.checkpoint("start").name] = out(capsule, FILES)
    for step in range(24):
        if chance.random() < 0.3:
            capsule.restore(name := chance.choice(list(recorded)))
            assert out(capsule, FILES) == recorded[name], step
        capsule.run(";".join(chance.choice(forms.split("|")).format(path(), path(), n=f"{step}.{n}") for n in range(4)))
        files, kind = out(capsule, FILES), chance.choice(["snapshot", "snapshot", "fork", "checkpoint"])
        if kind == "snapshot":
            copy = any_client.start(image=capsule.snapshot(f"step-{step}").name)
        elif kind == "fork":
            (copy,) = capsule.fork()
        else:
            recorded[capsule.checkpoint(f"c{step}").name] = files
            (copy,) = capsule.fork(checkpoint=(name := chance.choice(list(recorded))))
            files = recorded[name]
        assert out(copy, FILES) == files, (step, kind)
        copy.delete()


def test_later_snapshots_and_forks_store_only_the_change(daemon, client, capsule):
    def copies():
        return len(list(daemon.state.glob("layers/*/root/workspace/large")))

    capsule.run("head -c 1000000 /dev/urandom >large")
    for number in range(12):
        capsule.write_file(f"small-{number}", "x")
        capsule.snapshot(f"later-{number}")
        capsule.checkpoint(f"c{number}")
    for copy in (*capsule.fork(), *capsule.fork(checkpoint="c3"), client.start(image="later-11")):
        assert out(copy, "stat -c '%h %s' large") == "1 1000000\n"
        assert copies() == 1
        copy.delete()
    capsule.delete()
    for number in range(12):
        client.delete_image(f"later-{number}")
    eventually(lambda: not copies())


def test_a_large_file_that_was_deleted_does_not_stay_beneath_later_snapshots(daemon, client, capsule):
    capsule.run("head -c 5000000 /dev/urandom >heavy")
    capsule.snapshot("with")
    capsule.run("rm heavy")
    assert capsule.snapshot("without").size_bytes < 1000
    client.delete_image("with")
    eventually(lambda: not list(daemon.state.glob("layers/*/root/workspace/heavy")))


def test_an_images_links_come_back_whole_after_a_restore(client, capsule):
    capsule.run("echo x >a; ln a b", check=True)
    capsule = client.start(image=capsule.snapshot("linked").name)
    capsule.checkpoint("start")
    capsule.run("rm a")
    capsule.snapshot("parted")
    capsule.restore("start")
    assert out(client.start(image=capsule.snapshot("whole").name), "find . -samefile a | sort") == "./a\n./b\n"


def test_files_that_were_written_during_a_snapshot_can_be_missing_from_the_next(client, capsule):
    capsule.run("mkdir d; cd d; seq 1500 | xargs touch", check=True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        taking = pool.submit(lambda: (capsule.snapshot("during"), capsule.checkpoint("during")))
        for number in itertools.takewhile(lambda _: not taking.done(), itertools.count()):
            capsule.write_file(f"d/passing-{number}", "x")
        taking.result()
    capsule.run("rm d/passing-*", check=True)
    assert out(client.start(image=capsule.snapshot("after").name), "ls -A d | wc -l") == "1500\n"


@needs_root
def test_a_write_through_a_mapping_is_seen_with_the_state_in_memory(scratch):
    write = "import mmap; f = open('f', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:] = m[:].upper()"
    setup = f"mkdir {scratch}/state && mount -t tmpfs -o mode=711 x {scratch}/state"
    with daemon_after(setup, scratch) as daemon, daemon.client() as client:
        capsule = client.start()
        capsule.write_file("f", "word")
        capsule.snapshot("before")
        capsule.run(["python3", "-c", write], check=True)
        assert capsule.fork()[0].read_file("f") == b"WORD"


def test_an_export_lacks_a_file_that_was_deleted_since_an_earlier_snapshot(client, scratch):
    (scratch / "root.tar").write_bytes(busybox())
    client.import_image("plain", scratch / "root.tar")
    capsule = client.start(image="plain")
    capsule.run("echo not-to-pass-on >token; echo to-be-kept >kept; rm /bin/ls", check=True)
    capsule.snapshot("early")
    capsule.run("rm token", check=True)
    capsule.snapshot("late")
    client.build(scratch, "built", text="FROM late\nRUN echo >more")
    for name in ("late", "built"):
        client.export_image(name, file := io.BytesIO())
        found = [each in file.getvalue() for each in (b"not-to-pass-on", b"to-be-kept", b".wh.ls")]
        assert found == [False, True, True]
