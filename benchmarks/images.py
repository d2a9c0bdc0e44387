"""What images, snapshots and forks cost, and what they cost the capsules beside them."""

import contextlib
import hashlib
import itertools
import json
import multiprocessing
import statistics
import tarfile

from capsule_client import Client
from capsuled.workers.helpers.as_caller.formats import ARCHITECTURE

from .harness import Row, benchmark, call, medians, p99, seconds
from .operations import MIB, small_files
from .peers import TRUE, Missing, podman_argv, private_mounts

NAMES = (f"image-{number}" for number in itertools.count())


def _probe(socket, capsule_id, stop, results):
    capsule, samples = Client(socket).capsule(capsule_id), []
    while not stop.poll(0.005):
        samples.append(seconds(lambda: capsule.run([TRUE])))
    results.send(samples)


@contextlib.contextmanager
def _bystander(bench):
    """Round trips in another capsule, from another process, during the block."""
    samples, (ours, theirs) = [], multiprocessing.Pipe()
    process = multiprocessing.Process(target=_probe, args=(bench.socket, bench.client.start().id, theirs, theirs))
    process.start()
    yield samples
    ours.send(None)
    samples += ours.recv()
    process.join()


def _beside(bench, label, work):
    with _bystander(bench) as usual:
        call("sleep", "1")
    with _bystander(bench) as during:
        work()
    label = f"Another capsule's round trip during {label} (p99 {p99(during) * 1000:.3g} ms)"
    return Row(label, statistics.median(during), "its usual median", statistics.median(usual), most=5)


@benchmark
def snapshots(bench):
    client, files = bench.client, small_files(bench.scratch(), 2000, 100 * MIB)
    capsule = client.start()
    capsule.upload(files)

    def snapshot():
        # An equal layer would be found, and never stored.
        capsule.run("date +%N >stamp")
        return capsule.snapshot(next(NAMES))

    def copy():
        target = bench.scratch()
        call("sh", "-c", f"cp -a {files} {target} && sync -f {target}")

    bench.settle()
    took = medians({"ours": snapshot, "cp": copy}, 5)
    yield Row("A snapshot of 100 MB in 2,000 files", took["ours"], "`cp -a` and `sync`", took["cp"], most=2)
    name = snapshot().name
    starts = medians({image: lambda image=image: client.start(image=image) for image in (name, "host")}, 30, pause=0.05)
    yield Row("A start from a snapshot", starts[name], "from `host`", starts["host"], most=1.5)
    plain = statistics.median(seconds(lambda: [client.start() for _ in range(100)]) for _ in range(3)) + took["ours"]
    yield Row(
        "100 forks",
        statistics.median(seconds(lambda: capsule.fork(100)) for _ in range(3)),
        "100 starts and a snapshot",
        plain,
        most=1,
    )
    yield _beside(bench, "snapshots", lambda: [snapshot() for _ in range(3)])
    yield _beside(bench, "100 forks", lambda: capsule.fork(100))


def _docker_archive(folder):
    """One layer with this host's Python library and `/usr/bin`, or the first 300 MB of them."""
    budget = 300 * MIB

    def within_budget(member):
        nonlocal budget
        budget -= member.size
        return member if budget > 0 and not member.islnk() else None

    with tarfile.open(folder / "layer.tar", "w") as layer:
        for path in ("/usr/include", "/usr/lib/python3", "/usr/bin"):
            layer.add(path, filter=within_budget)
    with (folder / "layer.tar").open("rb") as file:
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"]}
    config = json.dumps({"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs}).encode()
    name = f"{hashlib.sha256(config).hexdigest()}.json"
    (folder / name).write_bytes(config)
    (folder / "manifest.json").write_text(
        json.dumps([{"Config": name, "RepoTags": ["localhost/b:1"], "Layers": ["layer.tar"]}])
    )
    call("tar", "-C", folder, "-cf", folder / "image.tar", "layer.tar", name, "manifest.json")
    return folder / "image.tar"


@benchmark
def imports(bench):
    archive, ours, theirs = _docker_archive(bench.scratch()), [], []

    def load():
        bench.client.import_image("loaded", f"docker-archive:{archive}")

    for _ in range(3):
        bench.settle()
        ours.append(seconds(load))
        bench.client.delete_image("loaded")
        bench.settle()
        with contextlib.suppress(Missing), private_mounts():
            theirs.append(seconds(lambda: call(*podman_argv(bench.scratch()), "load", "-i", archive)))
    label = f"An import of {archive.stat().st_size / 1e6:.0f} MB"
    yield Row(label, statistics.median(ours), "`podman load`", statistics.median(theirs) if theirs else None, most=1)
    yield _beside(bench, "an import", load)
