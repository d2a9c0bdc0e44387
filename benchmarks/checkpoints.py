"""Checkpoints, restores, later snapshots and the interpreter."""

import itertools
import statistics

from .harness import Row, benchmark, call, medians, seconds
from .peers import TRUE, open_peers

FILL = "for d in $(seq 100); do mkdir $d; head -c 2500000 /dev/urandom | split -b 25000 - $d/; done"


@benchmark
def checkpoints(bench):
    capsule, copy, numbers = bench.client.start(), bench.scratch(), itertools.count()
    capsule.run(FILL, check=True)
    call("sh", "-c", FILL, cwd=copy)
    yield Row("The first checkpoint of 250 MB in 10,000 files", seconds(lambda: capsule.checkpoint("first")))
    bench.settle()

    def after_a_change(work, count):
        times = []
        for number in itertools.islice(numbers, count):
            capsule.write_file("1/aa", str(number))
            times.append(seconds(lambda number=number: work(f"c{number}")))
        return statistics.median(times)

    with open_peers(bench, "bubblewrap") as peers:
        beside = medians(peers | {"find": lambda: call("find", copy, "-printf", "%C@")}, 21)
    before = bench.client.disk_usage().capsules
    early = after_a_change(capsule.checkpoint, 100)
    yield Row("A checkpoint after one change", early, "bubblewrap", beside.get("bubblewrap"), most=3)
    yield Row("What 100 of those add", (bench.client.disk_usage().capsules - before) / 1e6, most=10, unit="MB")
    after_a_change(capsule.checkpoint, 800)
    yield Row("The last 100 of 1,000", after_a_change(capsule.checkpoint, 100), "the first 100", early)
    restoring = after_a_change(lambda _: capsule.restore("first"), 21)
    yield Row("A restore after one change", restoring, "bubblewrap", beside.get("bubblewrap"), most=3)
    capsule.spawn("python3 -um http.server").expect("Serving")
    yield Row("A checkpoint beside a server", after_a_change(capsule.checkpoint, 21), "`find`", beside["find"], most=2)
    capsule.snapshot("first")
    copying = statistics.median(seconds(lambda: call("cp", "-a", copy, bench.scratch())) for _ in range(3))
    bench.settle()
    yield Row("A later snapshot", after_a_change(capsule.snapshot, 5), "`cp -a`", copying, most=0.25)
    times = medians({"code": lambda: capsule.run_code("1"), "command": lambda: capsule.run([TRUE])}, 20, 20)
    yield Row("`run_code` of `1`", times["code"], "round trip", times["command"], most=1)
