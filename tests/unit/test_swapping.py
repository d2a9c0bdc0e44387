"""Replacing an entry of a host folder loses nobody's writing, wherever it is cut short or overtaken."""

import errno
import os

import pytest

from capsuled.workers.helpers.overlays import swapping
from capsuled.workers.helpers.overlays.swapping import Swap, Version


@pytest.fixture
def prepare(tmp_path):
    """Return a function that writes the two sides of a swap. None stands for no entry, and "/" for a folder."""
    parent = os.open(tmp_path, os.O_RDONLY)

    def make(name, text):
        if text is None:
            return None
        if text == "/":
            (tmp_path / name).mkdir()
        else:
            (tmp_path / name).write_text(text)
        return Version.of(os.lstat(tmp_path / name))

    yield lambda old, new: Swap(parent, "entry", "temporary", make("entry", old), make("temporary", new))
    os.close(parent)


def contents(folder):
    return {path.name: "/" if path.is_dir() else path.read_text() for path in folder.iterdir()}


def only(text):
    return {} if text is None else {"entry": text}


def finish(swap):
    """End a swap as an apply does, and return whether it stands and the name of what had to be kept."""
    if swap.settle():
        return True, None
    return False, swap.discard()


KINDS = [("old", "new"), (None, "new"), ("old", None), ("/", None), ("/", "new"), ("old", "/"), (None, "/")]


@pytest.mark.parametrize(("old", "new"), KINDS)
def test_a_swap_that_has_begun_is_finished(prepare, tmp_path, old, new):
    swap = prepare(old, new)
    swap.begin()
    assert finish(swap) == (True, None)
    assert contents(tmp_path) == only(new)


@pytest.mark.parametrize(("old", "new"), KINDS)
def test_a_swap_that_was_killed_before_it_began_is_undone(prepare, tmp_path, old, new):
    assert finish(prepare(old, new)) == (False, None)
    assert contents(tmp_path) == only(old)


@pytest.mark.parametrize(("old", "new"), KINDS)
def test_a_swap_that_was_killed_after_its_last_step_still_stands(prepare, tmp_path, old, new):
    swap = prepare(old, new)
    swap.begin()
    swap.settle()
    assert finish(swap) == (True, None)
    assert contents(tmp_path) == only(new)


@pytest.mark.parametrize(("old", "new"), [("old", "new"), (None, "new"), ("old", None)])
def test_what_the_host_writes_before_the_swap_stays(prepare, tmp_path, old, new):
    swap = prepare(old, new)
    (tmp_path / "entry").write_text("the host's")
    swap.begin()
    assert finish(swap) == (False, None)
    assert contents(tmp_path) == only("the host's")


@pytest.mark.parametrize("new", ["new", None])
def test_what_the_host_writes_between_the_check_and_the_rename_goes_back(prepare, tmp_path, new):
    swap = prepare("old", new)
    swap.begin()
    (tmp_path / "temporary").write_text("the host's")
    assert finish(swap) == (False, None)
    assert contents(tmp_path) == only("the host's")


def test_an_undo_that_was_killed_is_finished(prepare, tmp_path):
    swap = prepare("old", "new")
    swap.begin()
    (tmp_path / "temporary").write_text("the host's")
    assert not swap.settle()
    assert finish(swap) == (False, None)
    assert contents(tmp_path) == only("the host's")


def test_what_the_host_writes_to_the_new_entry_stays(prepare, tmp_path):
    swap = prepare("old", "new")
    swap.begin()
    (tmp_path / "entry").write_text("the host's")
    assert finish(swap) == (True, None)
    assert contents(tmp_path) == only("the host's")


def test_both_are_kept_if_the_host_writes_to_the_old_entry_and_the_new(prepare, tmp_path):
    swap = prepare("old", "new")
    swap.begin()
    (tmp_path / "temporary").write_text("earlier")
    (tmp_path / "entry").write_text("later")
    stands, kept = finish(swap)
    assert not stands
    assert kept.startswith("entry.conflict-")
    assert contents(tmp_path) == {"entry": "later", kept: "earlier"}


def test_a_file_that_is_open_for_writing_is_left_alone(prepare, tmp_path):
    swap = prepare("old", "new")
    with open(tmp_path / "entry", "a"):
        swap.begin()
        assert finish(swap) == (False, None)
    assert contents(tmp_path) == only("old")


@pytest.mark.parametrize("new", ["new", None])
def test_a_folder_that_the_host_has_added_to_stays(prepare, tmp_path, new):
    swap = prepare("/", new)
    (tmp_path / "entry" / "added").write_text("the host's")
    swap.begin()
    assert finish(swap) == (False, None)
    assert contents(tmp_path) == only("/")
    assert contents(tmp_path / "entry") == {"added": "the host's"}


def test_a_new_entry_that_the_host_has_removed_is_not_staged(prepare, tmp_path):
    swap = prepare("old", "new")
    assert swap.is_staged()
    (tmp_path / "temporary").unlink()
    assert not swap.is_staged()


@pytest.mark.parametrize("old", ["old", None])
def test_a_filesystem_with_only_the_plain_rename_takes_the_swap(prepare, tmp_path, monkeypatch, old):
    def plain_rename(one, other, flags, folder):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")
        os.rename(one, other, src_dir_fd=folder, dst_dir_fd=folder)

    monkeypatch.setattr(swapping, "renameat2", plain_rename)
    swap = prepare(old, "new")
    swap.begin()
    assert finish(swap) == (True, None)
    assert contents(tmp_path) == only("new")
