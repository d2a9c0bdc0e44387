"""The manual's examples, run as they stand. tests/unit/test_manual.py says what each tag of a block means."""

import re
import shlex
import subprocess
import sys

import pytest

from archives import busybox
from unit.test_manual import PAGES, blocks, output_of, start_example

# The code on these pages belongs in the daemon, and is no program for a reader to run.
FOR_DEVELOPERS = ("docs/architecture.md", "docs/contributing.md")
RUNNABLE = [page for page in PAGES if page not in FOR_DEVELOPERS and blocks(page, "console") + blocks(page, "python")]


def without_ids(text):
    return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", text)


def transcript(daemon, folder, session):
    """Run a session's commands in one bash, and return each with what it printed and any status but 0."""
    commands = re.findall(r"^\$ (.*)", session, re.MULTILINE)
    script = "".join(f'echo {shlex.quote(f"$ {line}")}; {{ {line}\n}} || echo "status $?"\n' for line in commands)
    return output_of(daemon, folder, "bash", "-c", script, stderr=subprocess.STDOUT)


@pytest.mark.parametrize("page", RUNNABLE)
def test_a_page_prints_what_it_shows(any_daemon, scratch, page):
    for block in blocks(page):
        if name := block.tag.partition(" file=")[2]:
            (scratch / name).write_text(block.code)
    if session := "".join(block.code for block in blocks(page, "console")):
        assert without_ids(transcript(any_daemon, scratch, session)) == without_ids(session)
    if programs := blocks(page, "python"):
        said = output_of(any_daemon, scratch, sys.executable, "-c", "\n".join(block.code for block in programs))
        assert said == "".join(block.output for block in programs)


def test_the_evaluation_on_an_imported_image(any_daemon, any_client, scratch):
    (scratch / "root.tar").write_bytes(busybox())
    any_client.import_image("base", scratch / "root.tar")
    block = blocks("docs/guides/evaluation.md", "python")[0]
    program = block.code.replace('image="host"', 'image="base"')
    assert program != block.code
    assert output_of(any_daemon, scratch, sys.executable, "-c", program) == block.output


def test_the_ci_job_with_a_restart_in_the_middle(any_daemon, scratch):
    (block,) = blocks("docs/guides/ci.md", "python")
    with start_example(any_daemon, scratch, sys.executable, "-c", block.code) as job:
        first = job.stdout.readline()
        any_daemon.restart()
        assert first + job.stdout.read() == block.output
    assert job.returncode == 0
