"""What it costs to work on a large folder through an overlay, and on a project with `capsule here`."""

import os
import random
import statistics
import time

from capsule_client import Mount

from .harness import Row, benchmark, call, medians, on_warm_memory, seconds

FILES = int(os.environ.get("PROJECT_FILES", "200000"))
GIT = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]


def source_tree(folder, count):
    """Folders of up to 30 files, four deep. Half of the files are under 1.1 kB, and a few have 100 kB."""
    chance = random.Random(count)
    made = 0
    while made < count:
        place = folder.joinpath(*(f"part-{chance.randrange(12)}" for _ in range(3)), f"módulo-{made}")
        place.mkdir(parents=True)
        for _ in range(min(chance.randint(1, 30), count - made)):
            made += 1
            (place / f"file-{made}.js").write_bytes(chance.randbytes(min(int(chance.lognormvariate(7, 1.5)), 10**6)))
    return folder


def _edit(folder, chance):
    """Change ten files, as a person does between two calls."""
    for _ in range(10):
        place = folder
        while place.is_dir():
            place = chance.choice(sorted(place.iterdir()))
        with place.open("ab") as file:
            file.write(b"more\n")
    time.sleep(0.05)


def _after_small_changes(bench, capsule, mount, kind):
    """Yield the rows for a later mount, a sync and a diff."""
    folder, chance = mount.host_path, random.Random(0)
    times = {"find": [], "A sync": [], "A diff": [], "A later mount": []}
    for turn in range(5):
        _edit(folder, chance)
        times["find"].append(
            seconds(lambda: call("find", folder, "-printf", "%T@ %C@\n", capture_output=False, stdout=-3))
        )
        times["A sync"].append(seconds(capsule.sync_changes))
        capsule.run(f"for n in $(seq 10); do echo {turn} >part-$n/part-1/mine; done", check=True)
        times["A diff"].append(seconds(lambda: capsule.diff("/src")))
        if not mount.own_copy:
            times["A later mount"].append(seconds(lambda: bench.client.start(mounts=[mount])))
    find = statistics.median(times.pop("find"))
    for work, samples in times.items():
        if samples:
            yield Row(f"{work} after ten changes, {kind}", statistics.median(samples), "`find`", find, most=2)


def _copy_time(bench, source, target):
    bench.settle()
    taken = on_warm_memory(lambda: call("cp", "-a", "--reflink=never", f"{source}/.", target))
    bench.settle()
    return taken


def _applies(bench, folder):
    """Yield the rows for an apply of new files, and for one that replaces every file. `cp` does the same each time."""
    empty, beside = bench.scratch(), bench.scratch()
    mounts = [Mount("m", host_path=empty, mode="overlay", target="/src"), Mount("new", host_path=folder)]
    capsule = bench.client.start(mounts=mounts, directory="/src")
    for work, script in (("new", "cp -r /mnt/new/. ."), ("changed", "find . -type f -exec truncate -s +1 {} +")):
        capsule.run(script, check=True)
        copy = _copy_time(bench, folder, beside)
        applied = on_warm_memory(lambda: capsule.apply_changes("m"))
        yield Row(f"An apply of {FILES:,} {work} files", applied, "`cp -a`", copy, most=2)
    assert capsule.diff("/src") == []


@benchmark
def overlays(bench):
    folder = source_tree(bench.scratch(), FILES)
    for kind, own_copy in (("shared copy", False), ("own copy", True)):
        mount = Mount("m", host_path=folder, mode="overlay", target="/src", own_copy=own_copy)
        copy = _copy_time(bench, folder, bench.scratch())
        first = on_warm_memory(lambda: bench.client.start(name="box", mounts=[mount], directory="/src"))  # noqa: B023
        yield Row(f"The first mount of {FILES:,} files, {kind}", first, "`cp -a`", copy, most=1.5)
        bench.settle()
        yield from _after_small_changes(bench, bench.client.capsule("box"), mount, kind)
        bench.clear()
    yield from _applies(bench, folder)


@benchmark
def here(bench):
    project = source_tree(bench.scratch(), 5000)
    (project / ".gitignore").write_text(".env\nnode_modules/\n*.log\n")
    (project / ".env").write_text("KEY=value\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"], ["gc", "-q"]):
        call(*GIT, *words, cwd=project)
    options = {"cwd": project, "env": os.environ | {"XDG_STATE_HOME": str(bench.scratch())}}
    bench.client.start(name="box")
    first = seconds(lambda: bench.cli("here", "--", "true", **options))
    yield Row("The first `capsule here -- true` on 5,000 files", first)
    works = {
        "here": lambda: bench.cli("here", "--", "true", **options),
        "exec": lambda: bench.cli("exec", "box", "--", "true", **options),
    }
    times = medians(works, 60)
    yield Row("`capsule here -- true` on 5,000 files", times["here"], "`capsule exec`", times["exec"], most=2)
