"""What many capsules and many records cost."""

import concurrent.futures
import time

import psutil

from .harness import Row, benchmark, medians, seconds
from .peers import TRUE

IDLE_SECONDS = 10


def _used_memory():
    """What the whole system cannot give back, the kernel's own included."""
    with open("/proc/meminfo") as file:
        kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in file}
    return 1024 * sum(kilobytes[name] for name in ("AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu"))


def _cpu_seconds(processes):
    total = 0
    for process in processes:
        with open(f"/proc/{process.pid}/schedstat") as file:
            total += int(file.read().split()[0]) / 1e9
    return total


def _run_many(capsules, count):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for _ in pool.map(
            lambda part: [capsules[n % len(capsules)].run([TRUE]) for n in range(part, count, 4)] and None, range(4)
        ):
            pass


@benchmark
def scale(bench):
    client, daemon = bench.client, psutil.Process(bench.process.pid)
    probe = client.start()

    def round_trip():
        return medians({"trip": lambda: probe.run([TRUE])}, 2000)["trip"]

    empty, before = round_trip(), _used_memory()
    capsules = [client.start() for _ in range(1000)]
    _run_many(capsules, 1000)
    bench.settle()
    yield Row("System memory of an idle capsule", (_used_memory() - before) / 1000 / 1e6, most=2, unit="MB")
    processes = [daemon, *daemon.children(recursive=True)]
    busy = _cpu_seconds(processes)
    time.sleep(IDLE_SECONDS)
    yield Row(
        "CPU of 1,000 idle capsules", 100 * (_cpu_seconds(processes) - busy) / IDLE_SECONDS, most=1, unit="% of a core"
    )

    capsules += [client.start() for _ in range(1000)]
    _run_many(capsules, 10_000)
    memory = daemon.memory_info().rss
    _run_many(capsules, 90_000)
    growth = (daemon.memory_info().rss - memory) / 1e6
    yield Row(
        f"Growth of the daemon ({memory / 1e6:.0f} MB, 2,000 capsules) over 90,000 commands", growth, most=10, unit="MB"
    )
    yield Row("Round trip with 2,000 capsules and 100,000 records", round_trip(), "an empty daemon", empty, most=1.5)

    for capsule in capsules[1000:]:
        capsule.kill()
    bench.process.kill()
    bench.process.wait()
    yield Row("Ready again, with 1,000 live capsules and 100,000 records", seconds(bench.start_daemon), most=3)
