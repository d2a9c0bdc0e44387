"""Checkpoints, projects, builds, stacks and Docker's API, at a usual size and at ten times that."""

import io
import os
import subprocess
import tarfile

import trio

from capsule_client import AsyncClient
from capsule_client.compose import Stack, load_project

from .builds import base_root
from .harness import BIN, Row, benchmark, call, seconds
from .projects import GIT, source_tree


def _checkpoints(bench, scale):
    count, capsule = 2000 * scale, bench.client.start()
    capsule.run(f"mkdir flat; cd flat; seq {count} | split -l1 -a5; cd ..; cp -al flat linked", check=True)
    files = f"{count:,} hard-linked pairs in two folders"
    yield f"A checkpoint of {files}", lambda: capsule.checkpoint("one")
    capsule.run("rm -r linked; echo more >>flat/xaaaaa", check=True)
    yield "A diff from it, through the CLI", lambda: bench.cli("diff", capsule.id, "--since", "one")
    yield "A restore of it", lambda: capsule.restore("one")
    yield "A fork of it", lambda: capsule.fork(checkpoint="one")
    yield "A snapshot of those", lambda: capsule.snapshot(f"growth-{scale}")
    yield (
        f"`run_code` that prints {100 * count:,} lines",
        lambda: capsule.run_code(f"for n in range({100 * count}): print(n)"),
    )
    cursor = max(event.cursor for event in bench.client.events(0, follow=False))

    async def run_many():
        async with AsyncClient(bench.socket) as client, trio.open_nursery() as nursery:
            for _ in range(20 * scale):
                nursery.start_soon(lambda: client.capsule(capsule.id).run("sleep 0.1", schedule="async"))

    yield f"{20 * scale} commands at once, through `AsyncClient`", lambda: trio.run(run_many)
    yield "Their events", lambda: list(bench.client.events(cursor, follow=False))


def _project(bench, scale):
    folder = source_tree(bench.scratch(), count := 1000 * scale)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        call(*GIT, *words, cwd=folder)
    options = {"cwd": folder, "env": os.environ | {"XDG_STATE_HOME": str(bench.scratch())}}
    yield f"The first `capsule here` on {count:,} committed files", lambda: bench.cli("here", "true", **options)
    bench.cli("here", "-c", "find part-* -type f -exec truncate -s +1 {} +", **options)
    yield "`capsule diff --patch` with all of them changed", lambda: bench.cli("diff", "--patch", **options)
    yield "`capsule apply` of that", lambda: bench.cli("apply", **options)


def _builds_and_stacks(bench, scale):
    folder = bench.scratch()
    steps = "".join(f"RUN echo {scale} >/file-{number}\n" for number in range(10 * scale))
    yield f"A build of {10 * scale} steps", lambda: bench.client.build(folder, "built", text=f"FROM growth\n{steps}")
    yield "Its export", lambda: bench.client.export_image("built", io.BytesIO())
    service = "{image: growth, command: sleep 600, stop_grace_period: 0s}"
    services = "".join(f"  s{number}: {service}\n" for number in range(3 * scale))
    (folder / "compose.yaml").write_text(f"name: growth\nservices:\n{services}")
    stack = Stack(bench.client, load_project(folder=folder))
    yield f"`up` and `down` of {3 * scale} services", lambda: (stack.up(), stack.down())


def _docker(bench, scale):
    import docker

    path, archive = bench.scratch() / "docker.sock", io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(source_tree(bench.scratch(), count := 1000 * scale), "tree")
    argv = [BIN / "capsule", "-H", bench.socket, "docker-api", "--listen", path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            engine = docker.DockerClient(f"unix://{path}")
            box, *_ = (engine.containers.run("growth", "sleep 600", detach=True) for _ in range(10 * scale))
            yield f"Listing {10 * scale} containers, through docker-py", engine.containers.list
            yield f"`put_archive` of {count:,} files", lambda: box.put_archive("/", archive.getvalue())
            yield "`get_archive` of those", lambda: list(box.get_archive("/tree")[0])
            yield f"An exec that prints {count:,},000 lines", lambda: box.exec_run(f"seq {count}000")
            talker = engine.containers.run("growth", f"seq {count}00", detach=True)
            talker.wait()
            yield f"The logs of {count * 100:,} lines", talker.logs
        finally:
            server.terminate()


@benchmark
def growth(bench):
    bench.client.import_image("growth", base_root(bench))
    for measure in (_checkpoints, _project, _builds_and_stacks, _docker):
        usual = [seconds(work) for _, work in measure(bench, 1)]
        bench.clear()
        for (name, work), tenth in zip(measure(bench, 10), usual, strict=True):
            yield Row(name, seconds(work), "a tenth of that", tenth, most=15)
        bench.clear()
