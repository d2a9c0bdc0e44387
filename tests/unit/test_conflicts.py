"""Which of a capsule's changes conflict with the host's. Two plain folders stand for an overlay's layers."""

import contextlib
import os
import time

import pytest

from capsuled.workers.helpers.as_caller.conflicts import Conflicts
from capsuled.workers.helpers.as_caller.host_folder import HostFolder
from capsuled.workers.helpers.common import baseline
from capsuled.workers.helpers.common.baseline import Baseline
from capsuled.workers.helpers.common.changes import Walk
from capsuled.workers.helpers.common.rights import OWN
from capsuled.workers.helpers.common.stacks import Layer, open_stack
from capsuled.workers.privilege import ROOTLESS

# A baseline leaves its file open until its helper exits.
pytestmark = pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Overlay:
    """A host folder as it was just mounted, and an empty upper layer."""

    def __init__(self, folder):
        self.folder = folder
        self.host = folder / "host"
        self.upper = folder / "upper"
        self.upper.mkdir()
        for name in ("file", "other", "sub/file", "spare/file"):
            write(self.host / name, "original")
        self.fd = os.open(self.host, os.O_RDONLY)
        baseline.record(self.fd, OWN, str(folder))
        self.since = time.time_ns()
        self.wait_for_file_clock()

    def wait_for_file_clock(self):
        """Wait until a change would get a later time than any so far."""
        now = time.time_ns()
        clock = self.folder / "clock"
        clock.touch()
        while clock.stat().st_ctime_ns <= now:
            clock.touch()

    def judge(self):
        """Map the path of each change to whether it conflicts, as an apply's plan does."""
        recorded = Baseline(str(self.folder))
        conflicts = Conflicts(HostFolder(self.fd, OWN), recorded, self.since)
        walk = Walk(recorded)
        walk.on_equal = recorded.note_equal
        layers = [(Layer(changed=True), str(self.upper)), (Layer(changed=False), str(self.host))]
        with contextlib.ExitStack() as stack:
            view = open_stack(layers, ROOTLESS.overlay_prefix, stack)
            return {"/".join(each.path): conflicts.has(each) for each in walk.changes(view, view.unchanged(), ())}


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    # Otherwise, on a busy machine, recording would fork the test's process.
    monkeypatch.setattr(baseline, "PATIENCE_SECONDS", 60)
    overlay = Overlay(tmp_path)
    yield overlay
    os.close(overlay.fd)


@pytest.fixture
def agreed(overlay):
    """An overlay in which both sides have come to the same new content of `file`."""
    write(overlay.upper / "file", "agreed")
    write(overlay.host / "file", "agreed")
    assert overlay.judge() == {}
    overlay.wait_for_file_clock()
    return overlay


def test_changes_of_the_capsule_alone_do_not_conflict(overlay):
    for name in ("file", "new", "sub/file", "made/file"):
        write(overlay.upper / name, "capsule")
    assert overlay.judge() == dict.fromkeys(["file", "new", "sub/file", "made", "made/file"], False)


@pytest.mark.parametrize("name", ["file", "sub/file", "new"])
def test_a_file_that_both_have_written_conflicts(overlay, name):
    write(overlay.upper / name, "capsule")
    write(overlay.host / name, "host")
    assert overlay.judge() == {name: True}


def test_the_hosts_changes_to_other_files_do_not_conflict(overlay):
    write(overlay.upper / "sub/file", "capsule")
    write(overlay.host / "sub/new", "host")
    write(overlay.host / "other", "host")
    assert overlay.judge() == {"sub/file": False}


def test_a_write_that_keeps_the_size_and_the_modification_time_conflicts(overlay):
    write(overlay.upper / "file", "capsule")
    before = (overlay.host / "file").stat()
    write(overlay.host / "file", "ORIGINAL")
    os.utime(overlay.host / "file", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert overlay.judge() == {"file": True}


def test_a_file_that_the_host_has_removed_conflicts(overlay):
    write(overlay.upper / "file", "capsule")
    (overlay.host / "file").unlink()
    assert overlay.judge() == {"file": True}


def test_an_old_file_in_a_folder_that_the_host_has_swapped_in_conflicts(overlay):
    write(overlay.upper / "sub/file", "capsule")
    (overlay.host / "sub").rename(overlay.host / "gone")
    (overlay.host / "spare").rename(overlay.host / "sub")
    assert overlay.judge() == {"sub/file": True}


@pytest.mark.parametrize(
    ("in_capsule", "on_host", "expected"),
    [(0o711, None, {"sub": False}), (None, 0o710, {}), (0o711, 0o710, {"sub": True})],
)
def test_a_folders_mode_conflicts_only_if_both_have_changed_it(overlay, in_capsule, on_host, expected):
    (overlay.upper / "sub").mkdir()
    for side, mode in ((overlay.upper, in_capsule), (overlay.host, on_host)):
        if mode:
            (side / "sub").chmod(mode)
    assert overlay.judge() == expected


def test_after_both_agree_the_capsule_may_change_a_file_again(agreed):
    write(agreed.upper / "file", "capsule")
    assert agreed.judge() == {"file": False}


def test_after_both_agree_the_hosts_write_is_no_change_of_the_capsules(agreed):
    write(agreed.host / "file", "host")
    assert agreed.judge() == {}


def test_after_both_agree_a_write_of_each_conflicts(agreed):
    write(agreed.upper / "file", "capsule")
    write(agreed.host / "file", "host")
    assert agreed.judge() == {"file": True}


def test_a_baseline_knows_what_was_there_what_was_not_and_what_it_never_saw(overlay):
    recorded = Baseline(str(overlay.folder))
    assert [recorded.has(path) for path in [("sub", "file"), ("sub", "new"), ("new", "file")]] == [True, False, None]


def test_a_line_that_was_cut_short_spoils_no_other(overlay):
    with open(overlay.folder / baseline.NAME, "a") as file:
        file.write('["other", nu')
    Baseline(str(overlay.folder)).note(("file",), None)
    recorded = Baseline(str(overlay.folder))
    assert (recorded.has(("file",)), recorded.has(("other",))) == (False, True)
