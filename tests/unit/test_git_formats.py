"""Our readers of git's files give what git does."""

import os
import random
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsuled.workers.helpers.overlays.git.ignoring import Ignores, Patterns
from capsuled.workers.helpers.overlays.git.index import parse_index
from capsuled.workers.helpers.overlays.git.objects import Objects, descends
from capsuled.workers.helpers.overlays.git.refs import read_refs
from capsuled.workers.helpers.overlays.git.settings import changes_a_program
from capsuled.workers.helpers.overlays.patching import GitFile, LineMatcher, file_patch
from capsuled.workers.helpers.overlays.tree import Tree
from support import make_tree, need, on_host

NAMES = ["a", "b", "ab", "a.x", "#c", "!d", "e ", "[f]", "A", "1"]
PIECES = [
    *"ab*?/",
    "**",
    "**/",
    "/**",
    "*.x",
    "[ab]",
    "[!a]",
    "[a-c]",
    "[[:digit:]]",
    "[",
    r"\#c",
    r"\!d",
    r"e\ ",
    " ",
    r"\[f]",
]


@pytest.fixture
def repository(tmp_path):
    need("git")
    on_host(tmp_path, "git init -qb main")
    return tmp_path


def read(path):
    return Path(path).read_bytes() if os.path.isfile(path) else None


@pytest.mark.parametrize("seed", range(40))
def test_we_ignore_what_git_ignores(repository, seed):
    chance = random.Random(seed)

    def patterns():
        lines = (
            chance.choice(["", "", "!", "/"]) + "".join(chance.choices(PIECES, k=chance.randint(1, 3)))
            for _ in range(4)
        )
        return chance.choice(["\n", "\r\n"]).join(lines)

    files = [f"{folder}{name}" for folder in ("", "a/", "b/", "a/b/", "a/b/a/") for name in NAMES]
    files = [path for path in files if not any(other.startswith(f"{path}/") for other in files)]
    rules = {path: patterns() for path in (".gitignore", "a/.gitignore", ".git/info/exclude")}
    make_tree(repository, dict.fromkeys(files, "") | rules)
    on_host(repository, "git add -f a/b/ab b/a")
    ignored = set(on_host(repository, "git ls-files -zoi --exclude-standard").split("\0"))
    ours = Ignores(read, str(repository))
    assert {path for path in files if ours.has(path)} == ignored & set(files), rules


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_index_counts_by_what_it_stages(tmp_path, version, algorithm):
    need("git")
    make_tree(tmp_path, dict.fromkeys(["a", "dir/é", "dir/" + "long" * 50, "z"], "x"))
    on_host(tmp_path, f"git init -q --object-format={algorithm}; git add .; git commit -qm first")
    on_host(tmp_path, f"git update-index --index-version {version}" + " --skip-worktree z" * (version > 2))
    first = parse_index(read(tmp_path / ".git/index"))
    assert [path.decode() for path in first.paths] == on_host(tmp_path, "git ls-files -z").split("\0")[:-1]
    on_host(tmp_path, "touch -d @5 a; git status; git write-tree")
    refreshed = parse_index(read(tmp_path / ".git/index"))
    assert (refreshed.staged, refreshed.tree) == (first.staged, on_host(tmp_path, "git rev-parse HEAD^{tree}").strip())
    on_host(tmp_path, "git update-index --chmod=+x a")
    staged = parse_index(read(tmp_path / ".git/index"))
    assert staged.staged != first.staged and staged.tree is None


@given(st.binary(max_size=200))
def test_any_bytes_are_an_index_or_are_not(data):
    index = parse_index(b"DIRC\0\0\0\4\0\0\0\1" + data)
    assert index is None or len(index.paths) == 1


@pytest.mark.parametrize(
    "packing", ["true", "git gc -q --aggressive", "git -c repack.useDeltaBaseOffset=false repack -qadf"]
)
def test_commits_and_refs_are_read_loose_or_packed(repository, packing):
    on_host(repository, 'for n in $(seq 30); do git commit -q --allow-empty -m "n$n" -m "$(seq 300)"; done')
    on_host(repository, f"git tag -am t v1 HEAD~3; git branch a/b HEAD~9; {packing}; git branch -f a/b HEAD~8")
    tree = Tree(os.open(repository, os.O_RDONLY))
    objects = Objects(tree, ".git")
    rows = [line.split(" ") for line in on_host(repository, "git log --format='%H %T %ct %s'").splitlines()]
    assert [[(c := objects.commit(row[0])).id, c.tree, str(c.time), c.subject] for row in rows] == rows
    assert descends(objects.commit, rows[0][0], rows[20][0]) and not descends(objects.commit, rows[20][0], rows[0][0])
    assert objects.commit("0" * 40) is objects.commit(rows[0][1]) is objects.commit("../../config") is None
    assert read_refs(tree, ".git") == dict(
        line.split()[::-1] for line in on_host(repository, "git show-ref").splitlines()
    )
    tree.refresh(), os.close(tree.top)


def test_a_packed_ref_cannot_name_a_path_outside_the_refs(repository):
    names = ["refs/../hooks/x", "hooks/x", "refs//x", "refs/heads/x.lock", "refs/heads/fine"]
    (repository / ".git/packed-refs").write_text("".join(f"{'1' * 40} {name}\n" for name in names))
    tree = Tree(os.open(repository, os.O_RDONLY))
    assert list(read_refs(tree, ".git")) == ["refs/heads/fine"]
    tree.refresh(), os.close(tree.top)


CONFIG_LINES = [
    "[core]", "[user]", '[remote "o"]', "[alias]", "[core] pager = x", "[user] name = x", "name = x", "name = x \\",
    "pager = x", "url = x", "# note \\", "; note", 'name = "x', "name = x\r[core]", "bare = false", "[core.x]", "\\",
    "name",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_settings_that_pass_as_harmless_differ_in_nothing_else_for_git(tmp_path, seed):
    need("git")
    chance, passed = random.Random(seed), 0

    def others(lines):
        (tmp_path / "config").write_text("\n".join(lines), newline="")
        done = subprocess.run(["git", "config", "-zlf", tmp_path / "config"], capture_output=True, text=True)
        harmless = ("user.name", "remote.o.url", "core.bare")
        return None if done.returncode else [each for each in done.stdout.split("\0") if not each.startswith(harmless)]

    for _ in range(400):
        old = ["[user]", *chance.choices(CONFIG_LINES, k=4)]
        new = [
            *old[: (at := chance.randint(0, 5))],
            *chance.choices(CONFIG_LINES, k=chance.randint(0, 2)),
            *old[at + chance.randint(0, 1) :],
        ]
        if not changes_a_program("\n".join(old).encode(), "\n".join(new).encode()):
            before, after = others(old), others(new)
            passed += 1
            assert before is None or after is None or before == after, (old, new)
    assert passed > 20


@given(*[st.lists(st.sampled_from([b"a", b"b", b"c", b"d"]), max_size=30)] * 2)
def test_matching_lines_turns_the_old_into_the_new(old, new):
    steps = LineMatcher(old, new).get_opcodes()
    assert [line for tag, i, j, k, m in steps for line in (old[i:j] if tag == "equal" else new[k:m])] == new


def test_far_apart_changes_in_a_long_file_give_short_hunks():
    lines = [b"%d\n" % n for n in range(100_000)]
    changed = [b"x\n" if n % 10_000 == 5 else line for n, line in enumerate(lines)]
    patch = b"".join(file_patch(b"f", *(GitFile(b"100644", b"".join(each)) for each in (lines, changed)), "sha1"))
    assert patch.count(b"\n") == 3 + 10 * 9


def test_a_pattern_with_many_stars_is_matched_at_once():
    """Backtracking over these would take far longer than a test may."""
    patterns = Patterns(["*a" * 40 + "*[b]", "**/a/" * 40 + "[b]"])
    assert patterns.match("a" * 200, False) is patterns.match("a/" * 200 + "a", False) is None
