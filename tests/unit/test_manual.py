"""The manual's links, generated pages and config file, and the reader of its code blocks.

A block's tag says what the tests do with it:

- `console` runs in bash and must print what it shows.
- `python` runs after the page's `console` blocks, and must print the `text` block that follows it, or nothing.
- `python extra=NAME` does the same by itself, among the tests of the integrations.
- `yaml file=NAME` is saved under that name before the page's other blocks run.
- `python fragment` is only compiled, and `sh` never runs: they need a model, the network or root.
"""

import os
import re
import runpy
import subprocess
from typing import NamedTuple

import pytest

from capsule_client.wire.errors import BY_KIND
from capsuled.base.config import Config, StartupError, load_config
from support import BIN, ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
GENERATOR = "docs/reference/generate.py"


class Block(NamedTuple):
    tag: str
    code: str
    output: str


def blocks(page, tag=None):
    found = map(Block._make, BLOCK.findall((ROOT / page).read_text()))
    return [block for block in found if tag in (None, block.tag)]


def start_example(daemon, folder, *argv, **options):
    """Start a program as a reader would: with `capsule` on the path, and as the daemon's user."""
    environment = {**os.environ, "CAPSULED_SOCKET": str(daemon.socket), "PATH": f"{BIN}:{os.environ['PATH']}"}
    environment["XDG_STATE_HOME"] = str(daemon.folder / "readers-state")
    os.chown(folder, daemon.uid, daemon.uid if daemon.ids else -1)
    options |= {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*daemon.prefix, *argv], **options)


def output_of(daemon, folder, *argv, **options):
    with start_example(daemon, folder, *argv, **options) as process:
        text = process.stdout.read()
    assert process.returncode == 0, text
    return text


def prose(path):
    return BLOCK.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return the file and the fragment of each link that stays within the repository."""
    path = ROOT / page
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(path)))
    return [((path.parent / target if target else path).resolve(), fragment) for target, fragment in found]


def test_the_generated_pages_are_up_to_date():
    pages = runpy.run_path(ROOT / GENERATOR)["pages"]()
    stale = [name for name, text in pages.items() if (ROOT / GENERATOR).with_name(name).read_text() != text]
    assert pages and not stale, f"run `python {GENERATOR}`"


def test_the_generator_shows_a_description_wherever_it_lies():
    parameters_of = runpy.run_path(ROOT / GENERATOR)["parameters_of"]
    described = {"type": "string", "description": "Its own."}
    parameters = [
        {"name": "a", "description": "The parameter's.", "schema": described},
        {"name": "b", "schema": described},
        {"name": "c", "schema": {"anyOf": [described, {"type": "null"}], "default": None}},
    ]
    meanings = [each.meaning for each in parameters_of({"params": parameters})]
    assert meanings == ["The parameter's.", "Its own.", "Its own."]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [
        f"{target}#{fragment}"
        for target, fragment in links(page)
        if not target.exists() or (fragment and fragment not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in linked] == []


def test_no_python_block_escapes_the_tests_by_a_mistyped_tag():
    for page in PAGES:
        for block in blocks(page):
            if block.tag.startswith("py"):
                assert re.fullmatch(r"python( fragment| extra=[\w-]+)?", block.tag), page
                compile(block.code, page, "exec")


def test_every_test_that_the_security_page_names_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/security.md").read_text())
    assert named and [name for name in named if f"def {name}(" not in source] == []


def test_the_table_of_errors_is_whole():
    text = (ROOT / "docs/reference/wire.md").read_text()
    rows = [f"| {error.code} | `{kind}` | `{error.__name__}` |" for kind, error in BY_KIND.items()]
    assert rows and [row for row in rows if row not in text] == []


def test_the_documented_config_has_the_defaults(tmp_path):
    (block,) = blocks("docs/reference/config.md", "toml")
    for saved in (block.code, "\ufeff" + block.code.replace("\n", "\r\n").rstrip()):
        (tmp_path / "c.toml").write_text(saved, newline="")
        assert load_config(tmp_path / "c.toml") == Config()


@pytest.mark.parametrize(
    "line", ['logLevel = "INFO"', 'retention.audit = "30.00:00:00"', "perUser.queuedBytes = 268435456"]
)
def test_a_value_may_be_spelled_in_other_ways(tmp_path, line):
    (tmp_path / "c.toml").write_text(line)
    assert load_config(tmp_path / "c.toml") == Config()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"[perUser]\ncapsule = 1", "`capsule`.*perUser"),
        (b'retention.audit = "7"', "timespan.*retention.audit"),
        (b'retention.audit = "a week"', "retention.audit.*not a duration"),
        (b'perUser.diskBytes = "2X"', "perUser.diskBytes.*not a size"),
        (b'memoryBytes = "1M"', "memoryBytes"),
        (b"logLevel = info", "line 1"),
        ("logLevel = 'info'".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, content, named):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(StartupError, match=named):
        load_config(tmp_path / "c.toml")
