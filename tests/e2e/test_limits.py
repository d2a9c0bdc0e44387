import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from capsule_client import LimitExceeded, Limits, Mount, Unsupported
from support import Daemon, acting_as, eventually, marker, need, needs_root, out, processes, running_daemon

MIB = 2**20
HOG = ["python3", "-c", "b = b'x' * 400_000_000"]


def test_running_out_of_memory_ends_the_command_alone(client, feature):
    feature("memoryLimit")
    capsule = client.start(limits=Limits(memory_bytes=48 * MIB))
    results = [capsule.run(HOG), capsule.run(["sh", "-c", '"$@"; exit 0', "sh", *HOG]), capsule.run("kill -KILL $$")]
    described = [client.command(result.command_id).describe() for result in results]
    assert [(each.result.status, each.end_reason, each.oom_killed) for each in described] == [
        ("killed", "outOfMemory", True),
        ("completed", "exited", True),
        ("completed", "signaled", False),
    ]
    assert "No space left" in capsule.run("cat /dev/zero >/dev/shm/full").stderr
    assert out(capsule, "echo alive") == "alive\n"


def test_programs_can_read_a_tight_limit_and_not_change_it(client, feature):
    feature("memoryLimit")
    capsule = client.start(limits=Limits(memory_bytes=48 * MIB))
    (path,) = out(capsule, "find /sys/fs/cgroup -name memory.max -o -name memory.limit_in_bytes").split()
    assert out(capsule, f"cat {path}") == f"{48 * MIB}\n"
    for change in (f"echo {96 * MIB} >{path}", f"mkdir {os.path.dirname(path)}/x", "touch /sys/fs/cgroup/x"):
        assert "Read-only" in capsule.run(change, elevated=True).stderr


def test_a_full_process_table_can_be_cleared(any_daemon, any_client):
    if not any_daemon.info.features["processLimit"]:
        with pytest.raises(Unsupported, match="delegated cgroup"):
            any_client.start(limits=Limits(processes=20))
        assert any_client.start().get().limits == Limits()
        return
    capsule, name = any_client.start(limits=Limits(processes=20)), marker()
    command = capsule.spawn(f"for i in $(seq 99); do sleep {name} & done; wait")
    command.expect("Resource temporarily unavailable")
    eventually(lambda: len(processes("sleep", name)) == 19)
    assert capsule.run(["true"]).status == "spawn_failed"
    capsule.write_file("still", "possible")
    assert command.cancel().process_cleanup.reaped_child_count >= 19
    assert capsule.run(["true"]).exit_code == 0


def test_cpus(client, feature):
    feature("cpuLimit")
    spin = "import time\nwhile time.process_time() < 0.1: pass"
    assert client.start(limits=Limits(cpus=0.1)).run(["python3", "-c", spin]).duration_ms > 500


def test_a_disk_limit_is_a_full_disk_for_that_capsule_alone(client, feature, scratch):
    feature("diskLimit")
    capsule = client.start(limits=Limits(disk_bytes=32 * MIB), mounts=[Mount("m", host_path=scratch, mode="overlay")])
    for path in ("big", "/tmp/big", "/mnt/m/big"):
        assert "No space left" in capsule.run(f"head -c 40M /dev/zero >{path}").stderr
        assert 20 * MIB < capsule.stats().disk_bytes < 32 * MIB
        out(capsule, f"echo small >{path}")
    assert out(capsule.fork()[0], "cat big /mnt/m/big; ! head -c 40M /dev/zero >more") == "small\nsmall\n"
    capsule.terminate()
    assert (capsule.read_file("big"), len(capsule.diff()), capsule.apply_changes("m").added) == (b"small\n", 4, 1)
    key = os.path.basename(os.path.dirname(client.command(capsule.history()[0].id).wait().output_path))
    capsule.delete()
    eventually(lambda: key not in subprocess.run(["losetup", "-a"], capture_output=True, text=True).stdout)


def test_stats(any_daemon, any_capsule):
    script = "import time; b = b'x' * 50_000_000; sum(range(5_000_000)); print(flush=True); time.sleep(99)"
    any_capsule.write_file("f", bytes(3 * MIB))
    command = any_capsule.spawn(["python3", "-c", script])
    command.expect("\n")
    stats = any_capsule.stats()
    assert [(each.pid, each.command) for each in stats.processes] == [(command.wait(0).pid, f"python3 -c {script}")]
    assert (
        stats.process_count == 1
        and stats.cpu_ms > 0
        and stats.memory_bytes > 50e6
        and 3 * MIB <= stats.disk_bytes < 4 * MIB
    )
    assert "python3 -c" in any_daemon.cli("stats", any_capsule.id).stdout
    assert "\ncapsuled_capsules 1.0\n" in any_daemon.cli("metrics").stdout


def test_time_limits_act_as_terminate(client):
    old, idle = client.start(maximum_duration=0.3, commands=["sleep 99"]), client.start(idle_timeout=0.5)
    busy = idle.spawn("cat", input=True)
    assert (old.wait().status, old.get().commands[0].status) == ("Finished", "AbortedOnTermination")
    assert "maximumDuration" in old.get().commands[0].failure_details
    assert idle.wait(700).status == "Running"
    busy.write(close=True)
    assert idle.wait().status == "Finished"


@pytest.mark.parametrize("restart", [False, True])
def test_a_capsule_ends_with_its_client(own_daemon, restart):
    script = "import sys, capsule_client as c"
    script += "; print(c.Client(sys.argv[1]).start(ends_with_client=True).id, flush=True); input()"
    with (
        own_daemon.client() as client,
        subprocess.Popen([sys.executable, "-c", script, own_daemon.socket], stdin=-1, stdout=-1) as owner,
    ):
        capsule = client.capsule(owner.stdout.readline().decode().strip())
        if restart:
            own_daemon.restart()
        assert capsule.wait(50).status == "Running"
        owner.kill()
        assert capsule.wait().status == "Finished"


def test_memory_is_limited_over_all_capsules(feature):
    feature("memoryLimit")
    with running_daemon(config=f"memoryBytes = {200 * MIB}") as daemon, daemon.client() as client:
        assert client.start().run(HOG).status == "killed"


def test_retention_removes_only_what_has_ended_and_old_output():
    config = '[retention]\ncapsules = "00:00:00.5"\naudit = "00:00:01"\noutputBytes = 1000000'
    with running_daemon(config=config) as daemon, daemon.client() as client:
        live = client.start()
        with client.start() as ended:
            gone = ended.run("echo x")
        results = [live.run("head -c 400000 /dev/zero") for _ in range(4)]
        eventually(lambda: [capsule.id for capsule in client.capsules()] == [live.id])
        assert [os.path.exists(result.output_path) for result in (gone, *results)] == [False, False, False, True, True]
        assert (len(live.history()), len(live.audit())) == (2, 4)
        with daemon.raw() as raw:
            eventually(lambda: "error" in raw.ask("audit.get", auditId=gone.audit_id))
            assert (
                raw.ask("commands.run", capsuleId=live.id, id=results[0].command_id, command="true")["error"]["data"][
                    "kind"
                ]
                == "conflict"
            )


@pytest.fixture
def small_disk(request, scratch, feature):
    """A daemon whose state folder is a filesystem of 256 MiB, in a mount namespace of its own."""
    feature("diskLimit")
    daemon = Daemon(scratch, config=request.param)
    subprocess.run(["mke2fs", "-qt", "ext4", "-m", "0", scratch / "image", "256M"], check=True, capture_output=True)
    daemon.state.mkdir()
    daemon.prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -o loop {scratch}/image {daemon.state} && exec "$@"',
        "sh",
    ]
    daemon.errors_expected = True
    daemon.start()
    (daemon.state / "capsules").mkdir()
    yield daemon
    daemon.stop()


SLOW_FILL = "while head -c 2M /dev/zero; do sleep 0.01; done"


@needs_root
@pytest.mark.parametrize("small_disk", [f"diskFloorBytes = {120 * MIB}"], indirect=True)
@pytest.mark.parametrize("filling", [f"{SLOW_FILL} >f", SLOW_FILL, f"exec >f; rm f; {SLOW_FILL}"])
def test_the_capsule_that_fills_the_disk_is_stopped(small_disk, filling):
    with small_disk.client() as client:
        large, filler = client.start(), client.start()
        out(large, "head -c 40M /dev/zero >f")
        large.spawn("while sleep 0.01; do echo >>f; done")
        filler.spawn(filling)
        assert "diskFloorBytes" in filler.wait().failure_details
        assert out(large, "echo alive") == "alive\n"


@needs_root
@pytest.mark.parametrize("small_disk", [f"perUser.diskBytes = {40 * MIB}"], indirect=True)
def test_a_users_share_of_the_disk(small_disk):
    with small_disk.client(4400) as client, small_disk.client(4401) as other:
        filler = client.start(commands=[f"{SLOW_FILL} >f"])
        assert "perUser.diskBytes" in filler.wait().failure_details
        with pytest.raises(LimitExceeded, match="delete capsules"):
            client.start()
        other.start()
        filler.delete()
        eventually(lambda: small_disk.cli("ls").returncode == 0 and starts(client))


def starts(client):
    try:
        return client.start()
    except LimitExceeded:
        return None


@needs_root
@pytest.mark.parametrize("small_disk", ["diskFloorBytes = 0"], indirect=True)
def test_a_full_disk_gives_clear_errors_and_a_whole_store(small_disk):
    with small_disk.client() as client:
        kept, filler = client.start(), client.start()
        earlier = kept.run("echo earlier")
        talker = kept.spawn("read; seq 1000000", input=True)
        filler.run("cat /dev/zero >f; for i in $(seq 999); do echo >$i; done 2>/dev/null")
        talker.write("\n")
        assert talker.wait().status == "killed" and "No space left" in talker.describe().command.failure_details
        with pytest.raises(LimitExceeded, match="disk"):
            for _ in range(5000):
                kept.run(["true", "x" * 10_000])
        filler.delete()
        eventually(lambda: json.loads(small_disk.cli("doctor", "--json").stdout)["problem"] is None)
        small_disk.restart()
        assert (client.command(earlier.command_id).wait(), talker.wait().status) == (earlier, "killed")
        assert out(kept, "echo later") == "later\n"


def test_a_command_fails_rather_than_lose_its_output_for_lack_of_descriptors(scratch):
    daemon = Daemon(scratch)
    daemon.prefix = ["prlimit", "--nofile=100"]
    daemon.start()
    try:
        with daemon.client() as client:
            capsule = client.start()
            results = [capsule.run("sleep 99 >&- 2>&- & echo a; echo b >&2") for _ in range(100)]
    finally:
        daemon.stop()
    assert {result.stdout + result.stderr for result in results if result.status == "completed"} == {"a\nb\n"}
    failures = [(result.status, "open files" in result.stderr) for result in results if result.status != "completed"]
    assert set(failures) == {("spawn_failed", True)}


@needs_root
@pytest.mark.parametrize("small_disk", [f"diskFloorBytes = 0\nperUser.diskBytes = {40 * MIB}"], indirect=True)
def test_images_count_towards_the_share(small_disk, scratch):
    (source := scratch / "source").mkdir()
    with small_disk.client(4400) as client:
        (source / "f").write_bytes(os.urandom(25 * MIB))
        client.import_image("first", source)
        client.import_image("the-same", source)
        (source / "f").write_bytes(os.urandom(25 * MIB))
        with pytest.raises(LimitExceeded, match=r"perUser\.diskBytes"):
            client.import_image("second", source)
        subprocess.run(["fallocate", "-l", "256M", source / "f"], check=True)
        with pytest.raises(LimitExceeded, match=r"No space left|disk is full"):
            client.import_image("as-large-as-the-disk", source)
        assert [image.name for image in client.images()] == ["first", "the-same"]


@needs_root
@pytest.mark.parametrize("small_disk", [f"perUser.diskBytes = {20 * MIB}"], indirect=True)
def test_imports_at_the_same_time_count_each_other(small_disk, scratch):
    small_disk.socket.chmod(0o666)
    with acting_as(4400):
        raw = small_disk.raw()
    for name in "abc":
        (scratch / name).mkdir()
        (scratch / name / "f").write_bytes(os.urandom(12 * MIB))
    with raw:
        for name in "abc":
            raw.send("images.import", name=name, source=str(scratch / name))
        assert sum("result" in raw.receive() for _ in "abc") == 1


@needs_root
@pytest.mark.parametrize(
    ("small_disk", "uid", "named"),
    [("", None, "diskFloorBytes) with files"), ("diskFloorBytes = 0", 4400, "perUser.diskBytes) with files")],
    indirect=["small_disk"],
)
def test_the_capsule_that_uses_up_the_inodes_is_stopped(small_disk, uid, named):
    with small_disk.client() as client, small_disk.client(uid) as other:
        neighbour = client.start(commands=["sleep 999"])
        out(neighbour, "seq 5000 | xargs touch", schedule="immediate")
        filler = other.start(commands=["seq 999999 | xargs -n 200 sh -c 'touch \"$@\"; sleep 0.01'"])
        assert named in filler.wait().failure_details
        assert out(neighbour, "seq 100 | sed s/^/x/ | xargs touch; echo alive", schedule="immediate") == "alive\n"


def test_the_largest_capsule_pays_when_all_together_have_too_much(feature):
    feature("memoryLimit")
    hold = """python3 -uc 'import time; x = b"a" * (%d << 20); print("up"); time.sleep(999)'"""
    with running_daemon(config=f"memoryBytes = {600 * MIB}") as daemon, daemon.client() as client:
        small, large, growing = (client.start(limits=Limits(memory_bytes=450 * MIB)) for _ in range(3))
        modest = small.spawn(hold % 100)
        modest.expect("up")
        many = [large.spawn(hold % 30) for _ in range(9)]
        for command in many:
            command.expect("up")
        eventually(lambda: out(small, f"cat /proc/{modest.wait(0).pid}/oom_score_adj") == "500\n")
        others = [modest]
        for _ in range(6):
            others.append(growing.spawn(hold % 30))
            others[-1].expect("up")
        eventually(lambda: "killed" in {command.wait(0).status for command in (*many, *others)})
        assert {command.wait(0).status for command in others} == {"running"}
        large.delete()
        growing.delete()
        client.start()
        eventually(lambda: out(small, f"cat /proc/{modest.wait(0).pid}/oom_score_adj") == "1000\n")


def test_input_that_waits_is_not_charged_to_the_capsule(client, feature):
    feature("memoryLimit")
    capsule = client.start(limits=Limits(memory_bytes=48 * MIB))
    wait = "until [ -e go ]; do sleep 0.05; done; wc -c"
    commands = [capsule.spawn(wait, stdin="x" * 10 * MIB) for _ in range(10)]
    capsule.write_file("go", "")
    assert {command.wait().stdout for command in commands} == {f"{10 * MIB}\n"}


def test_java_sizes_its_heap_for_the_capsule(client, feature):
    feature("memoryLimit")
    need("java")
    capsule = client.start(limits=Limits(memory_bytes=512 * MIB))
    assert (
        out(capsule, "java -XX:+PrintFlagsFinal -version | awk '$2 == \"MaxHeapSize\" { print $4 }'")
        == f"{128 * MIB}\n"
    )
    assert out(capsule, "find /sys/fs/cgroup -mindepth 2 -type d") == ""


def test_each_capsule_has_one_share_of_the_cpu_however_many_sessions_it_makes(daemon, client, feature):
    """The scheduler would otherwise give each session a share."""
    feature("cpuLimit")
    name = marker()
    for _ in range(2):
        client.start().spawn(["setsid", "-w", "sleep", name])
    sleepers = eventually(lambda: len(found := processes("sleep", name)) == 2 and found)
    lines = [Path(f"/proc/{each.pid}/cgroup").read_text().splitlines() for each in sleepers]
    groups = [next((line for line in own if re.match(r"\d+:cpu[,:]", line)), own[-1]) for own in lines]
    assert groups[0] != groups[1]


USE_UP_INOTIFY = """
import ctypes, time
libc, count = ctypes.CDLL(None), 0
while libc.inotify_init() >= 0: count += 1
print("used", count, flush=True); time.sleep(999)
"""


def test_a_capsule_cannot_use_up_inotify(any_daemon, any_client):
    hog = any_client.start().spawn(["python3", "-c", USE_UP_INOTIFY])
    assert int(hog.expect(re.compile(r"used (\d+)\n"))[1]) > 10
    probe = ["-c", "import ctypes; assert ctypes.CDLL(None).inotify_init() >= 0"]
    out(any_client.start(), ["python3", *probe])
    subprocess.run([*any_daemon.prefix, sys.executable, *probe], check=True)
