"""The same work on the host, in a capsule on `host`, and in a project's capsule."""

import json
import os
import shutil

from capsule_client.cli.project.locating import LABEL

from .harness import Row, benchmark, call, medians
from .projects import source_tree

PATH = "/usr/local/bin:/usr/bin:/bin"
CPYTHON_TESTS = "test_argparse test_csv test_fileinput test_glob test_json"
FUNCTION = "double f{0}_{1}(double x) {{ for (int i = 0; i < {1}; i++) x = sin(x) * {0} + sqrt(x + i); return x; }}\n"
TEST = "import json, subprocess, tempfile, unittest\nclass T(unittest.TestCase):\n" + "".join(
    f"  def test_{n}(self):\n    with tempfile.TemporaryFile('w+') as f:\n"
    "      json.dump(list(range(5000)), f); f.seek(0)\n"
    "      self.assertEqual(subprocess.run(['wc', '-w'], stdin=f, capture_output=True).stdout.split(), [b'5000'])\n"
    for n in range(300)
)
LOOK_UP = """
import os, sys
for folder, _, names in os.walk('/usr/lib'):
    for name in names:
        os.lstat(f'{folder}/{name}')
"""
CHURN = """
import os, sys, tempfile
with tempfile.TemporaryDirectory(dir=sys.argv[1]) as top:
    for folder in range(100):
        os.mkdir(f'{top}/{folder}')
        for number in range(50):
            with open(f'{top}/{folder}/{number}', 'wb') as file:
                file.write(bytes(1000))
"""
NODE_TEST = "require('node:test')('loads', () => Object.keys(require('./package.json').dependencies).map(require))"


def _npm_project(folder):
    """Thirty packages of 200 files each, as archives, with a lock file."""
    archives = {}
    for number in range(30):
        package = source_tree(folder / "sources/package", 200 + number)
        (package / "package.json").write_text(json.dumps({"name": f"p{number}", "version": "1.0.0"}))
        (package / "index.js").write_text(f"module.exports = {number}")
        call("tar", "-czf", folder / f"p{number}.tgz", "-C", package.parent, "package")
        shutil.rmtree(package.parent)
        archives[f"p{number}"] = f"file:p{number}.tgz"
    (folder / "package.json").write_text(json.dumps({"dependencies": archives}))
    (folder / ".npmrc").write_text("offline=true\naudit=false\nfund=false\nupdate-notifier=false\n")
    (folder / "all.test.js").write_text(NODE_TEST)
    call("npm", "install", "--package-lock-only", "--cache", folder / "sources", cwd=folder)
    shutil.rmtree(folder / "sources")


def _project(bench):
    folder = bench.scratch()
    for unit in range(40):
        functions = "".join(FUNCTION.format(unit, number) for number in range(20))
        (folder / f"u{unit}.c").write_text(f"#include <math.h>\n#include <stdio.h>\n#include <stdlib.h>\n{functions}")
    makefile = "CFLAGS = -O2 -fPIC\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -shared -o all.so $^\n"
    for name, text in {"Makefile": makefile, "test_all.py": TEST, "look_up.py": LOOK_UP, "churn.py": CHURN}.items():
        (folder / name).write_text(text)
    if shutil.which("npm", path=PATH):
        _npm_project(folder)
    return folder


def _rows(bench, works):
    """Time each work, which is given as its shell text and its target, in each of the three places."""
    folder, plain = _project(bench), bench.client.start(variables={"PATH": PATH})
    plain.upload(f"{folder}/.")
    variables = {"PATH": PATH, "LANG": "C.UTF-8", "HOME": os.fspath(bench.scratch())}
    bench.cli("here", "--", "true", cwd=folder, env=variables)
    here = bench.client.capsule(bench.client.capsules(labels={LABEL: os.fspath(folder)})[0].id)
    for work, (text, most) in works.items():
        if failure := plain.run(text).exit_code:
            print(f"| {work} | missing: it exits with {failure} | | | |", flush=True)
            continue
        bench.settle()
        places = {
            "on `host`": lambda text=text: plain.run(text, check=True),
            "in `here`": lambda text=text: here.run(text, check=True),
            "outside": lambda text=text: call("bash", "-c", text, cwd=folder, env=variables),
        }
        found = medians(places, 5)
        outside = found.pop("outside")
        for place, taken in found.items():
            yield Row(f"{work}, {place}", taken, "the host", outside, most=most)


@benchmark
def many_files(bench):
    works = {
        "Looking up all of `/usr/lib`": ("/usr/bin/python3 look_up.py", 1.2),
        "Making and deleting 5,000 files in the working folder": ("/usr/bin/python3 churn.py .", 1.15),
        "Making and deleting 5,000 files in `/tmp`": ("/usr/bin/python3 churn.py /tmp", 1.15),
    }
    yield from _rows(bench, works)


@benchmark
def real_work(bench):
    works = {
        "A C build": "make -Bs",
        "300 tests that each start a process": "/usr/bin/python3 -m unittest -q test_all",
        "Five of CPython's own test modules": f"/usr/bin/python3 -m test -q {CPYTHON_TESTS}",
        "`npm ci` of 6,000 files and a test run": "npm ci && node --test all.test.js",
    }
    yield from _rows(bench, {work: (text, 1.07) for work, text in works.items()})
