"""The other methods, at a usual size and at ten times that, and real work inside and outside."""

import os
import subprocess

from capsule_client import SecretMount

from .harness import Row, benchmark, medians, seconds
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


CPYTHON_TESTS = "test_argparse test_csv test_fileinput test_glob test_json"
FUNCTION = "double f{0}_{1}(double x) {{ for (int i = 0; i < {1}; i++) x = sin(x) * {0} + sqrt(x + i); return x; }}\n"
TEST = "import json, subprocess, tempfile, unittest\nclass T(unittest.TestCase):\n" + "".join(
    f"  def test_{n}(self):\n    with tempfile.TemporaryFile('w+') as f:\n"
    "      json.dump(list(range(5000)), f); f.seek(0)\n"
    "      self.assertEqual(subprocess.run(['wc', '-w'], stdin=f, capture_output=True).stdout.split(), [b'5000'])\n"
    for n in range(300)
)


@benchmark
def real_work(bench):
    """`gcc`, `make` and `unittest` on a generated project, and a real test suite."""
    folder, capsule = bench.scratch(), bench.client.start()
    for unit in range(40):
        functions = "".join(FUNCTION.format(unit, number) for number in range(20))
        (folder / f"u{unit}.c").write_text(f"#include <math.h>\n#include <stdio.h>\n#include <stdlib.h>\n{functions}")
    (folder / "Makefile").write_text(
        "CFLAGS = -O2 -fPIC\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -shared -o all.so $^\n"
    )
    (folder / "test_all.py").write_text(TEST)
    capsule.upload(f"{folder}/.")
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": os.fspath(folder)}
    works = {"A C build": "make -Bs", "300 tests that each start a process": "python3 -m unittest -q"}
    if capsule.run("python3 -c 'import test.test_json'").exit_code == 0:
        works["Five of CPython's own test modules"] = f"python3 -m test -q {CPYTHON_TESTS}"
    else:
        print("| CPython's own tests | missing: the host's python3 has none | | | |", flush=True)
    for work, text in works.items():
        options = {"cwd": folder, "env": environment, "capture_output": True, "check": True}
        inside = lambda text=text: capsule.run(text, check=True)  # noqa: E731
        outside = lambda text=text, options=options: subprocess.run(["bash", "-c", text], **options)  # noqa: E731
        found = medians({"inside": inside, "outside": outside}, 7)
        yield Row(f"{work}, in a capsule", found["inside"], "on the host", found["outside"], most=1.05)
