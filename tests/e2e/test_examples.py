"""The examples in the docs, run as they stand."""

import os
import re
import subprocess
import sys

import pytest

from archives import busybox
from capsuled.base.config import Config, StartupError, load_config
from support import BIN, ROOT, make_tree


def example(daemon, *argv, **options):
    environment = {**os.environ, "CAPSULED_SOCKET": str(daemon.socket), "PATH": f"{BIN}:{os.environ['PATH']}"}
    argv = [*daemon.prefix, *argv]
    return subprocess.Popen(
        argv, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, **options
    )


def output_of(daemon, *argv, **options):
    with example(daemon, *argv, **options) as process:
        text = process.stdout.read()
    assert process.returncode == 0
    return text


def test_the_agent(any_daemon, scratch):
    test = "import unittest, calc\nclass T(unittest.TestCase):\n  def test(self): self.assertEqual(calc.add(1, 2), 3)"
    make_tree(scratch, {"calc.py": "def add(a, b): return a - b", "test_calc.py": test}, any_daemon.uid)
    said = output_of(any_daemon, sys.executable, ROOT / "docs/examples/agent.py", scratch)
    assert said == "before: 1\nafter: 0\nserved: True\nchanges: modified /src/calc.py\n"
    assert "a + b" in (scratch / "calc.py").read_text()


def test_the_evaluation(any_daemon, scratch):
    (scratch / "root.tar").write_bytes(busybox())
    assert (
        output_of(any_daemon, sys.executable, ROOT / "docs/examples/evaluation.py", scratch / "root.tar")
        == "4 of 32 passed\n"
    )


def test_the_ci_job_with_a_restart_in_the_middle(any_daemon):
    with example(any_daemon, sys.executable, ROOT / "docs/examples/ci.py") as job:
        assert job.stdout.readline() == "Finished built\n"
        any_daemon.restart()
        assert job.stdout.read() == "Finished tested\nFinished deploying with ***\nError hanging\n"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["README.md", "docs/client.md"])
def test_python_blocks(daemon, scratch, page):
    assert output_of(daemon, sys.executable, "-c", "\n".join(blocks(page, "python")), cwd=scratch)


@pytest.mark.parametrize("page", ["docs/cli.md", "docs/protocol.md"])
def test_console_blocks_print_what_they_show(daemon, scratch, page):
    (session,) = blocks(page, "console")
    commands, shown = (
        re.findall(r"^\$ (.*)", session, re.MULTILINE),
        re.sub(r"^\$ .*\n", "", session, flags=re.MULTILINE),
    )
    assert output_of(daemon, "bash", "-c", "\n".join(commands), cwd=scratch) == shown


def test_the_documented_config_has_the_defaults(scratch):
    (text,) = blocks("docs/operating.md", "toml")
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n").rstrip()):
        (scratch / "c.toml").write_text(saved, newline="")
        assert load_config(scratch / "c.toml") == Config()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"[perUser]\ncapsule = 1", "`capsule`.*perUser"),
        (b'retention.audit = "7d"', "timespan.*retention.audit"),
        (b"logLevel = info", "line 1"),
        ("logLevel = 'info'".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_config_names_the_cause(scratch, content, named):
    (scratch / "c.toml").write_bytes(content)
    with pytest.raises(StartupError, match=named):
        load_config(scratch / "c.toml")


def test_every_test_that_the_security_page_names_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/security.md").read_text())
    assert named and [name for name in named if f"def {name}(" not in source] == []
