"""What it costs to get work in and out."""

import os
import random
import statistics

from capsule_client import Mount

from .harness import Row, benchmark, call, medians, on_warm_memory, seconds
from .peers import TRUE

MIB = 2**20


@benchmark
def mount(bench):
    capsule, folder = bench.client.start(), bench.scratch()
    trip = medians({"trip": lambda: capsule.run([TRUE])}, 300)["trip"]
    for mode in ("readOnly", "overlay"):
        times = []
        for _ in range(40):
            times.append(seconds(lambda: capsule.mount(Mount("m", host_path=folder, mode=mode))))  # noqa: B023
            capsule.unmount("m")
        yield Row(f"A mount into a live capsule: {mode}", statistics.median(times), "round trip", trip, most=10)


def _each_way(bench, work, source, baseline):
    times = {"in": [], "out": [], "cp": []}
    for _ in range(3):
        capsule, back = bench.client.start(), bench.scratch()
        bench.settle()
        times["cp"].append(on_warm_memory(lambda: call("cp", "-r", "--reflink=never", source, back / "copy")))  # noqa: B023
        times["in"].append(on_warm_memory(lambda: capsule.upload(source, "copy")))  # noqa: B023
        times["out"].append(on_warm_memory(lambda: capsule.download("copy", back / "back")))  # noqa: B023
        call("diff", "-r", source, back / "back")
    for way in ("in", "out"):
        yield Row(f"{work}, {way}", statistics.median(times[way]), baseline, statistics.median(times["cp"]), most=4)


def small_files(folder, count, total):
    chance = random.Random(0)
    for number in range(count):
        path = folder / f"package-{number % 50}" / f"módulo-{number}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(chance.randbytes(chance.randint(0, 2 * total // count)))
    return folder


@benchmark
def copies(bench):
    large = bench.scratch() / "large"
    large.write_bytes(os.urandom(256 * MIB))
    yield from _each_way(bench, "A file of 256 MiB", large, "`cp`")
    yield from _each_way(bench, "5,000 small files", small_files(bench.scratch(), 5000, 10 * MIB), "`cp -r`")
