"""What a command costs."""

import concurrent.futures
import statistics
import subprocess
import sys
import time
from pathlib import Path

from .builds import base_root
from .harness import BIN, Row, benchmark, call, in_turns, medians, on_warm_memory, p99, seconds
from .peers import FLOOR, PEERS, TRUE, open_peers

OURS = "capsuled"
GIB = 2**30
CAPSULES = 8


@benchmark
def round_trip(bench):
    capsule = bench.client.start()
    with open_peers(bench) as works:
        slow = {name: works.pop(name) for name in ["podman exec"] if name in works}
        samples = in_turns({OURS: lambda: capsule.run([TRUE], check=True), **works}, rounds=20, each=25)
        samples |= in_turns(slow, rounds=20)
    bench.round_trips = {name: statistics.median(times) for name, times in samples.items()}
    ours = bench.round_trips[OURS]
    yield Row("Round trip of `/bin/true`", ours, FLOOR, bench.round_trips[FLOOR], most=2)
    yield Row("The same, 99th percentile", p99(samples[OURS]), FLOOR, p99(samples[FLOOR]))
    for name in sorted(samples.keys() - {OURS, FLOOR}):
        peer = PEERS[name]
        kind = f"{'isolates' if peer.isolates else 'no sandbox'}, {'keeps state' if peer.keeps_state else 'no state'}"
        label = f"{name} ({kind}; p99 {p99(samples[name]) * 1000:.3g} ms)"
        yield Row("Round trip", ours, label, bench.round_trips[name], most=peer.most if peer.isolates else None)


@benchmark
def beside_a_flood(bench):
    capsule, flooder = bench.client.start(), bench.client.start()
    work = {OURS: lambda: capsule.run([TRUE])}
    quiet = medians(work, 500)[OURS]
    flood, samples = None, []
    while len(samples) < 1500:
        if flood is None or flood.wait(0).status != "running":
            flood = flooder.spawn(["yes"])
        samples += in_turns(work, 50)[OURS]
    yield Row("Round trip, 99th percentile, beside a flood of output", p99(samples), "quiet median", quiet, most=5)


@benchmark
def start(bench):
    def first_command():
        bench.client.start().run([TRUE], check=True)

    def whole_life():
        capsule = bench.client.start()
        capsule.run([TRUE], check=True)
        capsule.delete()

    with open_peers(bench, "bubblewrap") as peers:
        spaced = medians({OURS: first_command, **peers}, 40, pause=0.1)
        yield Row(
            "New capsule and its first command, now and then",
            spaced[OURS],
            "bubblewrap",
            spaced.get("bubblewrap"),
            most=0.5,
        )
        bench.clear()
        total = {}
        for name, work in {OURS: whole_life, **peers}.items():
            total[name] = sum(seconds(work) for _ in range(500))
            bench.settle()
        yield Row(
            "Start, command and delete, 500 back to back",
            total[OURS],
            "bubblewrap",
            total.get("bubblewrap"),
            most=2.5,
        )


@benchmark
def lives(bench):
    """Whole lives beside kern's, with the same files as the root of both."""
    archive = base_root(bench)
    bench.client.import_image("lives", archive)

    def whole_life():
        capsule = bench.client.start(image="lives")
        capsule.run([TRUE], check=True)
        capsule.delete()

    with open_peers(bench, "kern box", root=archive.removesuffix(".tar")) as peers:
        total = dict.fromkeys([OURS, *peers], 0.0)
        for _ in range(5):
            for name, work in {OURS: whole_life, **peers}.items():
                total[name] += sum(seconds(work) for _ in range(100)) / 500
                bench.settle()
    yield Row(
        "Start, command and delete, back to back, on an image", total[OURS], "kern box", total.get("kern box"), most=0.5
    )


def _count_for(duration, work):
    count, end = 0, time.monotonic() + duration
    while time.monotonic() < end:
        work()
        count += 1
    return count / duration


def _rate(works):
    with concurrent.futures.ThreadPoolExecutor(len(works)) as pool:
        return sum(pool.map(lambda work: _count_for(1, work), works))


@benchmark
def throughput(bench):
    capsules = [bench.client.start() for _ in range(CAPSULES)]
    with open_peers(bench, FLOOR, "bubblewrap") as peers:
        teams = {name: [work] * CAPSULES for name, work in peers.items()}
        teams[OURS] = [lambda capsule=capsule: capsule.run([TRUE]) for capsule in capsules]
        rounds = [{name: _rate(works) for name, works in teams.items()} for _ in range(3)]
    rates = {name: statistics.median(found[name] for found in rounds) for name in teams}
    for name in peers:
        least = 2 if name == "bubblewrap" else None
        yield Row(
            f"Commands a second, {CAPSULES} capsules at once", rates[OURS], name, rates[name], least=least, unit="/s"
        )


@benchmark
def output(bench):
    target = bench.scratch() / "out"
    producers = {"zeros": f"head -c {GIB} /dev/zero"}
    producers |= {f"lines of {width} bytes": f"yes {'x' * (width - 1)} | head -c {GIB}" for width in (80, 16)}
    for kind, producer in producers.items():
        ours, theirs = [], []
        for _ in range(5):
            capsule = bench.client.start()
            ours.append(on_warm_memory(lambda: capsule.run(producer, check=True)))  # noqa: B023 - called at once
            bench.clear()
            theirs.append(on_warm_memory(lambda: call("bash", "-c", f"{producer} | cat >{target}")))  # noqa: B023
            target.unlink()
            bench.settle()
        yield Row(
            f"1 GiB of output, stored and hashed: {kind}",
            statistics.median(ours),
            "`… \\| cat > file`",
            statistics.median(theirs),
            most=2,
        )


def _peak(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@benchmark
def input(bench):
    capsule, before = bench.client.start(), _peak(bench.process.pid)
    pipeline = f"head -c {GIB} /dev/zero | {{}} sha256sum"
    cli = f"{BIN}/capsule -H {bench.socket} exec {capsule.id} --"
    sums = {}

    def run(prefix):
        sums[prefix] = subprocess.run(["bash", "-c", pipeline.format(prefix)], capture_output=True, check=True).stdout

    ours, theirs = seconds(lambda: run(cli)), seconds(lambda: run(""))
    assert sums[cli] == sums[""]
    yield Row("1 GiB piped through `capsule exec … -- sha256sum`", ours, "the bare pipe", theirs)
    yield Row("Growth of the daemon's peak memory during that", _peak(bench.process.pid) - before, most=50, unit="MB")


@benchmark
def terminal(bench):
    capsule = bench.client.start()
    command = capsule.spawn("stty -icanon; echo ready; exec cat >/dev/null", interactive=True)
    command.expect("ready\r\n")
    echoes = command.chunks(len(command.read()))
    echo = medians({OURS: lambda: (command.write("x"), next(echoes))}, 500)
    yield Row("A keystroke's echo on a terminal", echo[OURS], most=0.002)
    capsule.run("cd /tmp; export A=1; f() { :; }", shell="main")
    works = {OURS: lambda: capsule.run("f", shell="main", check=True), "bash": lambda: call("bash", "-c", ":")}
    found = medians(works, 20, each=10)
    yield Row("A command in a named shell", found[OURS], "`bash -c`", found["bash"], most=1.5)


@benchmark
def cli(bench):
    capsule = bench.client.start()
    works = {
        OURS: lambda: bench.cli("exec", capsule.id, "--", "true"),
        "python": lambda: call(sys.executable, "-c", "pass"),
    }
    with open_peers(bench, "podman exec") as peers:
        found = medians(works | peers, 30)
    work = "`capsule exec … -- true`, the whole process"
    yield Row(work, found[OURS], "`python -c pass`", found["python"], most=3)
    yield Row(work, found[OURS], "podman exec", found.get("podman exec"), most=0.5)
