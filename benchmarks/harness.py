"""A daemon with default settings, a stopwatch, and the table of results."""

import compileall
import contextlib
import dataclasses
import mmap
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import capsule_client
import capsuled
from capsule_client import Client, ConnectionFailed

BIN = Path(sys.executable).parent
BENCHMARKS = {}


def benchmark(function):
    BENCHMARKS[function.__name__.replace("_", "-")] = function
    return function


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def on_warm_memory(work):
    """A virtual machine's first touch of a page costs ten times its copy, and would fall on either side by chance."""
    mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    return seconds(work)


def in_turns(works, rounds, each=1, pause=0.0):
    """Samples for each work. They take turns, so that a slow moment of the host falls on all alike."""
    samples = {name: [] for name in works}
    for work in works.values():
        work()
    for _ in range(rounds):
        for name, work in works.items():
            for _ in range(each):
                if pause:
                    time.sleep(pause)
                samples[name].append(seconds(work))
    return samples


def medians(works, rounds, each=1, pause=0.0):
    return {name: statistics.median(times) for name, times in in_turns(works, rounds, each, pause).items()}


def p99(samples):
    return statistics.quantiles(samples, n=100, method="inclusive")[98]


def call(*argv, **options):
    subprocess.run(argv, check=True, **{"stdin": subprocess.DEVNULL, "capture_output": True, **options})


def show(value, unit):
    if unit == "s":
        value, unit = (value * 1000, "ms") if value < 1 else (value, "s")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


@dataclasses.dataclass
class Row:
    """`most` and `least` bound the ratio to the baseline or, with no baseline, the value."""

    work: str
    value: float
    baseline: str = ""
    baseline_value: float | None = None
    most: float | None = None
    least: float | None = None
    unit: str = "s"

    @property
    def judged(self):
        return self.value / self.baseline_value if self.baseline_value else self.value

    @property
    def met(self):
        if self.baseline and not self.baseline_value:
            return True
        return (self.most is None or self.judged <= self.most) and (self.least is None or self.judged >= self.least)

    def __str__(self):
        sign, bound = ("≤", self.most) if self.least is None else ("≥", self.least)
        target = (
            ""
            if bound is None or (self.baseline and not self.baseline_value)
            else f"{sign} {f'{bound:.3g}' if self.baseline_value else show(bound, self.unit)}"
        )
        against = f"{self.baseline}: {show(self.baseline_value, self.unit)}" if self.baseline_value else self.baseline
        ratio = f"{self.judged:.3g}" if self.baseline_value else ""
        cells = self.work, show(self.value, self.unit), against, ratio, target + ("" if self.met else " **missed**")
        return f"| {' | '.join(cells)} |"


class Bench:
    def __init__(self, folder):
        self.folder, self.socket = folder, folder / "d.sock"
        self.client = Client(self.socket)
        self.process = None
        self.round_trips = {}

    def start_daemon(self):
        argv = [BIN / "capsuled", "--socket", self.socket, "--state-dir", self.folder / "state"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(argv, stderr=log)
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionFailed), Client(self.socket, reconnect_seconds=0) as probe:
                return probe.info()
            time.sleep(0.005)
        raise RuntimeError((self.folder / "log").read_text())

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def cli(self, *words, **options):
        call(BIN / "capsule", "-H", self.socket, *words, **options)

    def clear(self):
        for capsule in self.client.capsules():
            self.client.capsule(capsule.id).delete()
        self.settle()

    def settle(self):
        """Let the last work's deletions and writes finish, so that they do not fall on the next."""
        time.sleep(0.2)
        while any((self.folder / "state/trash").iterdir()):
            time.sleep(0.05)
        call("sync", "-f", self.folder)


@contextlib.contextmanager
def open_bench():
    # As pip does when it installs them.
    for package in (capsuled, capsule_client):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    folder = Path(tempfile.mkdtemp(prefix="capsuled-bench-", dir="/var/tmp"))
    folder.chmod(0o755)
    bench = Bench(folder)
    try:
        bench.start_daemon()
        bench.client.start().delete()
        yield bench
    finally:
        bench.clear()
        bench.client.close()
        bench.process.terminate()
        bench.process.wait()
        call("rm", "-rf", "--one-file-system", folder)
