"""Builds from Dockerfiles, beside buildah."""

import itertools
import os
import shutil

from .harness import Row, benchmark, call, medians
from .peers import private_mounts, program

FILES = 20_000
SOURCE = "".join(f"int f{number}(int x) {{ return x * {number} + 1; }}\n" for number in range(300))
COMPILE = "for n in $(seq 30); do cp /src/one.c /src/$n.c; gzip -9 <$(which busybox) >/src/$n.gz; done; mkdir /many"


def base_root(bench):
    """Make a tar of a root with busybox."""
    root = bench.scratch()
    (root / "bin").mkdir()
    shutil.copy(program("busybox"), root / "bin")
    call("chroot", root, "/bin/busybox", "--install", "-s", "/bin")
    (root / "usr").symlink_to(".")
    call("tar", "-cf", f"{root}.tar", "-C", root, ".")
    return f"{root}.tar"


def buildah_with_base(bench, archive):
    store = bench.scratch()
    argv = [program("buildah"), "--root", store / "r", "--runroot", store / "s", "--storage-driver=overlay"]
    call(*argv, "from", "--name=base", "scratch")
    call(*argv, "add", "base", archive, "/")
    call(*argv, "commit", "--signature-policy", policy(store), "base", "base")
    options = [
        "--ulimit=nofile=1024:1024",
        "--ulimit=nproc=1024:1024",
        "--layers",
        "--isolation=chroot",
        "--pull=never",
        "--signature-policy",
        policy(store),
    ]
    return lambda context: call(*argv, "build", *options, "-t", "made", context)


def policy(folder):
    (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    return folder / "policy.json"


@benchmark
def builds(bench):
    numbers = itertools.count()
    archive = base_root(bench)
    bench.client.import_image("base", archive)
    small, large = bench.scratch(), bench.scratch()
    (small / "one.c").write_text(SOURCE)
    for number in range(FILES):
        (large / f"d{number // 100}").mkdir(exist_ok=True)
        (large / f"d{number // 100}/f{number}").write_bytes(os.urandom(1000))
    (large / "Dockerfile").write_text("FROM base\nCOPY . /src\nRUN ls /src >/list\n")

    def write(*steps):
        (small / "Dockerfile").write_text("\n".join(["FROM base", f"ENV NEW={next(numbers)}", *steps]))

    real = (
        "COPY one.c /src/",
        f"RUN {COMPILE}",
        "RUN cd /many; seq 5000 | xargs touch",
        "RUN tar -czf /out.tgz /src /many",
    )
    cases = {
        "Ten small steps": (small, lambda: write(*(f"RUN echo {step} >/f{step}" for step in range(10))), 0.2),
        "Those, all cached": (small, lambda: None, 0.5),
        f"A rebuild after one file of {FILES:,} has changed": (
            large,
            lambda: (large / "d0/f0").write_text(str(next(numbers))),
            0.5,
        ),
        f"{FILES:,} files, all cached": (large, lambda: None, 0.5),
        "Four steps that compress, and make 5,000 files": (small, lambda: write(*real), 1),
    }
    with private_mounts():
        builders = {
            "ours": lambda context: bench.cli("build", "-t", "made", context),
            "buildah": buildah_with_base(bench, archive),
        }
        for work, (context, change, most) in cases.items():
            works = {name: lambda b=build, c=change, x=context: (c(), b(x)) for name, build in builders.items()}
            times = medians(works, 3)
            yield Row(work, times["ours"], "buildah", times["buildah"], most=most)
