"""The other methods, at a usual size and at ten times that."""

from capsule_client import SecretMount

from .harness import Row, benchmark, seconds
from .operations import small_files

MIXED = "import sys\nfor n in range({}): print('línea', n, file=(sys.stdout, sys.stderr)[n % 2], flush=True)"


def _queue(bench, count):
    capsule = bench.client.start()
    holder = capsule.spawn("sleep 999", schedule="sequential")
    yield f"{count:,} entries queued", seconds(lambda: [capsule.exec(":") for _ in range(count)])
    yield f"{count:,} entries listed", seconds(capsule.history)
    yield f"{count:,} queued entries run", seconds(lambda: (holder.cancel(), capsule.run(":")))
    yield f"{count:,} audit entries listed", seconds(capsule.audit)
    yield f"{count:,} entries deleted", seconds(capsule.delete)


def _tree(bench, count):
    capsule = bench.client.start()
    capsule.upload(small_files(bench.scratch(), count, count * 100), "tree")
    yield f"{count:,} changed files in a diff", seconds(capsule.diff)
    capsule.run(f"mkdir flat; cd flat; seq {count} | xargs touch")
    yield f"{count:,} files in a listing", seconds(lambda: capsule.list_files("flat"))
    yield (
        f"{count:,} files written one by one",
        seconds(lambda: [capsule.write_file(f"w/{n}", "x") for n in range(count)]),
    )


def _output(bench, count):
    bench.client.set_secret("s", "0123456789-a-token\n")
    plain, masked = bench.client.start(), bench.client.start(secret_mounts=[SecretMount("s", "s")])
    yield (
        f"{100 * count:,} non-ASCII lines on alternating streams",
        seconds(lambda: plain.run(["python3", "-c", MIXED.format(100 * count)])),
    )
    yield f"{count:,},000 short lines, observed", seconds(lambda: plain.run(f"seq {count}000", observe=lambda *_: None))
    yield f"{count:,},000 short lines, masked", seconds(lambda: masked.run(f"seq {count}000"))
    yield (
        f"{count:,},000 short lines, through the CLI",
        seconds(lambda: bench.cli("exec", plain.id, "seq", f"{count}000")),
    )


@benchmark
def wide(bench):
    for measure in (_queue, _tree, _output):
        usual = [took for _, took in measure(bench, 1000)]
        for (work, took), tenth in zip(measure(bench, 10_000), usual, strict=True):
            yield Row(work, took, "a tenth of that", tenth, most=15)
