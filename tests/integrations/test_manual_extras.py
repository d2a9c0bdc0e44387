"""The manual's examples that need an extra."""

import contextlib
import sys

import pytest

from support import needs_root, own_network
from unit.test_manual import PAGES, blocks, output_of

EXAMPLES = [
    pytest.param(block, id=block.tag, marks=[needs_root] if block.tag.endswith("=ray") else [])
    for page in PAGES
    for block in blocks(page)
    if block.tag.startswith("python extra=")
]


@pytest.mark.parametrize("block", EXAMPLES)
def test_an_example_prints_what_it_shows(daemon, scratch, monkeypatch, block):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with own_network() if block.tag.endswith("=ray") else contextlib.nullcontext():
        assert output_of(daemon, scratch, sys.executable, "-c", block.code) == block.output
