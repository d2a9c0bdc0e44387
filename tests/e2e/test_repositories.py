"""Git repositories in an overlay: commits reach the host, none of the host's is lost, and nothing is made to run."""

import random

import pytest

from capsule_client import Conflict, Mount
from support import GIT_VARIABLES, USER_ID, make_tree, need, on_host, out, tree_of

FILES = {"a": "one\n", "b": "one\n", "src/c": "one\n", ".gitignore": "build/\n*.log\n"}
# Makes the capsule's copy of the first commit claim the second as its parent, and moves `main` back to it.
FORGE = """
first=$(git rev-parse HEAD~); forged=$(git commit-tree -p HEAD -m forged HEAD^{tree}); cd .git
cp -f objects/${forged:0:2}/${forged:2} objects/${first:0:2}/${first:2}; echo $first >refs/heads/main
"""
EVERY_COMMIT = "git log --all --format=%s | sort | xargs"


@pytest.fixture
def repository(scratch):
    need("git")
    folder = make_tree(make_tree(scratch, {}, USER_ID) / "repo", FILES, USER_ID)
    on_host(folder, "git init -qb main; git add .; git commit -qm first; echo two >b; git commit -qam second")
    return folder


def start(client, repository, **options):
    mount = Mount("m", host_path=repository, mode="overlay", target="/src", **options)
    return client.start(mounts=[mount], directory="/src", variables=GIT_VARIABLES)


@pytest.fixture
def box(client, repository):
    return start(client, repository)


def commit(name):
    return f"echo {name} >{name}; git add {name}; git commit -qm {name}"


def is_sound(repository):
    return on_host(repository, "git fsck --no-dangling 2>&1; git status --short") == ""


@pytest.mark.parametrize("own_copy", [False, True])
@pytest.mark.parametrize("tidying", ["true", "git gc -q"])
def test_commits_travel_both_ways(any_client, repository, own_copy, tidying):
    box = start(any_client, repository, own_copy=own_copy)
    out(box, f"{commit('x')}; git tag v1; git checkout -qb side; {commit('y')}; {tidying}")
    review = box.review_changes("m")
    summary = [(ref.name, ref.commit_count, [line[8:] for line in ref.commits]) for ref in review.refs]
    assert summary == [("refs/heads/main", 1, ["x"]), ("refs/heads/side", 2, ["y", "x"]), ("refs/tags/v1", 1, ["x"])]
    assert [change.path for change in review.changes] == ["/src/x", "/src/y"]
    on_host(repository, "touch a; git status")
    box.apply_changes("m")
    assert on_host(repository, "git log -3 --format=%s%d") == "y (HEAD -> side)\nx (tag: v1, main)\nsecond\n"
    assert is_sound(repository) and not box.review_changes("m").has_work
    on_host(repository, f"git checkout -q main; git merge -q side; git branch -qd side; {commit('z')}; {tidying}")
    assert box.sync_changes().conflicts == []
    assert out(box, "git log -1 --format=%s%d; git branch; git status --short") == "z (HEAD -> main)\n* main\n"
    assert not box.review_changes("m").has_work


@pytest.mark.parametrize(("pattern", "path"), [("b", "b"), ("src/", "src/c")])
def test_a_commit_that_deletes_a_hidden_file_does_not_reach_the_host(client, repository, pattern, path):
    box = start(client, repository, hide=[pattern])
    first = out(box, "git rev-parse --short=12 HEAD; echo work >a; git commit -qam work").strip()
    for then in (f"git reset -q {first} -- {path}", "git commit -q --amend --no-edit; git add -u", "git reset -q"):
        with pytest.raises(Conflict, match=f"has deleted {path}, which is only hidden"):
            box.apply_changes("m")
        assert on_host(repository, "git log -1 --format=%s; git status --short") == "second\n"
        out(box, then)
    box.apply_changes("m")
    assert on_host(repository, "git show --format=%s --name-only").split() == ["work", "a"] and is_sound(repository)


def test_a_branch_that_never_had_a_hidden_file_has_not_deleted_it(client, repository):
    on_host(repository, f"git branch older; {commit('new.pem')}")
    box = start(client, repository, hide=["*.pem"])
    out(box, f"git checkout -qf older; {commit('x')}; echo staged >a; git add a")
    box.apply_changes("m")
    assert on_host(repository, "git log -1 --format=%s%d") == "x (HEAD -> older)\n"


@pytest.mark.parametrize("version", [2, 4])
def test_a_refreshed_index_is_no_change_and_a_staged_file_is(client, repository, version):
    on_host(repository, f"git update-index --index-version {version}")
    box = start(client, repository)
    out(box, "touch a b; git status")
    assert box.diff("/src") == []
    out(box, "echo mine >a; git add a")
    on_host(repository, "touch b; git status")
    box.apply_changes("m")
    assert on_host(repository, "git status --short") == "M  a\n"


@pytest.mark.parametrize("inside", ["true", "git gc -q"])
@pytest.mark.parametrize("outside", ["true", "git gc -q"])
def test_a_branch_that_both_have_moved_arrives_under_another_name(client, repository, inside, outside):
    on_host(repository, "git pack-refs --all")
    box = start(client, repository)
    out(box, f"{commit('mine')}; {inside}")
    on_host(repository, f"{commit('theirs')}; {outside}")
    before = tree_of(repository)
    with pytest.raises(Conflict, match="refs/heads/main"):
        box.apply_changes("m")
    assert tree_of(repository) == before
    (ref,) = box.apply_changes("m", skip_conflicts=True).refs
    assert on_host(repository, "git log -1 --format=%s") == "theirs\n" and is_sound(repository)
    on_host(repository, f"git merge -q --no-edit {ref.kept_as}")
    assert box.sync_changes().conflicts == []
    assert out(box, "git rev-parse HEAD; git status --short") == on_host(repository, "git rev-parse HEAD")
    assert not box.review_changes("m").has_work


def test_commits_on_two_branches_do_not_conflict(box, repository):
    out(box, f"git checkout -qb side; {commit('mine')}; git checkout -q main")
    on_host(repository, commit("theirs"))
    box.apply_changes("m")
    assert on_host(repository, EVERY_COMMIT) == "first mine second theirs\n" and is_sound(repository)


@pytest.mark.parametrize(
    "script",
    [
        "git reset -q --hard HEAD~",
        "git commit -q --amend -m other",
        "git branch -qD old; git tag -d v0; git stash clear",
        "git branch -f old HEAD~; git tag -f v0 HEAD~",
        "git branch -qD old; git stash clear; git reflog expire --expire=now --all; git gc -q --prune=now",
        "rm -rf .git",
        "rm -rf .git; git init -qb main; git add .; git commit -qm other",
        "git rev-parse HEAD >.git/shallow",
        FORGE,
        "for f in .git/objects/??/*; do rm -f $f; echo spoilt >$f; done",
        "echo mine >a; git stash -q; git stash drop -q 'stash@{1}'",
    ],
)
def test_none_of_the_hosts_commits_is_lost(client, repository, script):
    on_host(
        repository, f"git checkout -qb old; {commit('side')}; git checkout -q --detach; {commit('tagged')}; git tag v0"
    )
    on_host(repository, "git checkout -q main; for n in 1 2; do echo $n >a; git stash -q; done")
    listing = "git rev-list --all $(git stash list --format=%H)"
    commits, box = set(on_host(repository, listing).split()), start(client, repository)
    out(box, script)
    box.apply_changes("m", skip_conflicts=True)
    on_host(
        repository, "git reflog expire --expire-unreachable=now HEAD main old; git gc -q --prune=now; git fsck 2>&1"
    )
    assert commits <= set(on_host(repository, listing).split())


@pytest.mark.parametrize(
    ("inside", "outside"),
    [("git switch -qc feat", "true"), ("true", "git switch -qc feat"), ("git switch -qd", "true")],
)
def test_two_sides_on_different_branches_each_keep_their_own_files(box, repository, inside, outside):
    look = "git branch --show-current; git status --short; ls | xargs"
    out(box, f"{inside}; {commit('mine')}; echo edit >a")
    on_host(repository, f"{outside}; {commit('theirs')}; echo edit >b")
    branches = out(box, "git branch --show-current"), on_host(repository, "git branch --show-current")
    synced = box.sync_changes()
    assert (synced.conflicts, [each.follows for each in synced.checkouts]) == ([], [False])
    assert out(box, look) == f"{branches[0]} M a\n M b\na b mine src\n"
    box.apply_changes("m", skip_conflicts=inside.endswith("-qd"))
    assert on_host(repository, look) == f"{branches[1]} M a\n M b\na b src theirs\n"
    assert on_host(repository, EVERY_COMMIT) == "first mine second theirs\n"
    out(box, "echo more >>mine")
    assert box.review_changes("m").conflicts == ["/src/mine"]


def test_a_branch_whose_name_clashes_is_a_conflict(client, repository):
    on_host(repository, "git branch fix")
    box = start(client, repository)
    out(box, f"git branch -qD fix; git switch -qc fix/one; {commit('x')}")
    with pytest.raises(Conflict, match=r"nothing was written.*fix/one"):
        box.apply_changes("m")
    (ref,) = box.apply_changes("m", skip_conflicts=True).refs
    assert on_host(repository, f"git branch --show-current; git log -1 --format=%s {ref.kept_as}") == "main\nx\n"
    assert is_sound(repository)


def test_objects_that_the_host_has_pruned_come_back_with_the_commits_that_need_them(client, repository):
    on_host(repository, f"git switch -qc f; {commit('x')}; git switch -q main")
    box = start(client, repository)
    out(box, "git merge -q --no-ff --no-edit f")
    on_host(repository, "git branch -qD f; git reflog expire --expire=now --all; git gc -q --prune=now")
    box.apply_changes("m")
    assert is_sound(repository) and on_host(repository, "git show HEAD^2:x") == "x\n"


def test_a_repository_that_both_have_made_stays_a_conflict(box, repository):
    script = "git init -qb main inner; cd inner; git commit -q --allow-empty -m"
    out(box, f"{script} mine")
    on_host(repository, f"{script} theirs")
    for _ in range(2):
        assert "/src/inner/.git/refs/heads/main" in box.review_changes("m").conflicts
        box.sync_changes()
    assert out(box, "git -C inner log --format=%s") == "mine\n"


def test_a_moved_submodule_works_on_the_host(client, repository):
    on_host(repository, "git -c protocol.file.allow=always submodule -q add ./ lib; git commit -qm lib")
    box = start(client, repository, own_copy=True)
    out(box, "git mv lib moved; git commit -qam moved")
    assert box.apply_changes("m").left_out == []
    assert on_host(repository, "git status --short; git -C moved rev-parse --show-toplevel") == f"{repository}/moved\n"


def test_worktrees_that_only_one_side_has_are_neither_pruned_nor_registered(client, repository):
    on_host(repository, "git worktree add -q ../theirs")
    box = start(client, repository)
    out(box, "git worktree prune")
    assert not box.review_changes("m").has_work
    out(box, "git worktree add -q /tmp/mine")
    assert [each.path for each in box.apply_changes("m").left_out] == ["/src/.git/worktrees/mine"]
    assert on_host(repository, "ls .git/worktrees") == "theirs\n"


def test_a_stash_reaches_the_host(box, repository):
    for text in ("older", "newer"):
        out(box, f"echo {text} >a; git stash -q")
        box.apply_changes("m")
    assert on_host(repository, "git show 'stash@{1}:a' stash:a") == "older\nnewer\n"


def test_a_ref_that_git_has_locked_is_left_and_named(box, repository):
    out(box, "git branch new")
    on_host(repository, "touch .git/refs/heads/new.lock")
    with pytest.raises(Conflict, match="refs/heads/new"):
        box.apply_changes("m")
    on_host(repository, "rm .git/refs/heads/new.lock")
    box.apply_changes("m")
    assert on_host(repository, "git branch") == "* main\n  new\n"


def test_a_repository_that_the_capsule_made_arrives_whole_and_is_merged_from_then_on(box, repository):
    out(box, f"git init -qb main inner; cd inner; {commit('x')}")
    assert [(ref.repository, ref.commit_count) for ref in box.review_changes("m").refs] == [("/src/inner/.git", 1)]
    assert box.apply_changes("m").left_out == [] and is_sound(repository / "inner")
    out(box, "cd inner; git commit -q --amend -m other")
    box.apply_changes("m")
    assert on_host(repository / "inner", EVERY_COMMIT) == "other x\n"


RUNS = "printf '#!/bin/sh\\ntouch ran\\n'"
BARE = "mkdir -p plain/objects plain/refs; echo 'ref: refs/heads/main' >plain/HEAD"


@pytest.mark.parametrize(
    ("outside", "inside", "path"),
    [
        ("true", f"{RUNS} >.git/hooks/pre-commit", ".git/hooks/pre-commit"),
        ("true", "rm -r .git/hooks; mkdir mine; ln -s ../mine .git/hooks", ".git/hooks"),
        ("true", "git config core.fsmonitor 'touch ran'", ".git/config"),
        ("true", "git config alias.st '!touch ran'", ".git/config"),
        ("true", "git config remote.o.url 'ext::touch ran'", ".git/config"),
        ("true", "echo '[core] pager = touch ran' >>.git/config", ".git/config"),
        ("true", "git config include.path ../a", ".git/config"),
        ("true", "echo ../src >.git/commondir", ".git/commondir"),
        (
            "true",
            "mkdir .git/rebase-merge; echo 'exec x' >.git/rebase-merge/git-rebase-todo",
            ".git/rebase-merge/git-rebase-todo",
        ),
        ("true", "echo 'gitdir: ../elsewhere' >src/.git", "src/.git"),
        ("true", "git init -q src; git -C src config core.fsmonitor x", "src/.git/config"),
        ("true", f"{BARE}; git config -f plain/config core.pager x", "plain/config"),
        ("mkdir plain; git config -f plain/config core.pager x", BARE, "plain/HEAD"),
        ("git config core.hooksPath tools", f"mkdir tools; {RUNS} >tools/pre-push", "tools/pre-push"),
        ("git config core.hooksPath .husky/_", f"mkdir .husky; {RUNS} >.husky/pre-commit", ".husky/pre-commit"),
        ("ln -s ../../src/c .git/hooks/pre-commit", f"{RUNS} >src/c", "src/c"),
        ("git config filter.x.clean 'sh src/c'", f"{RUNS} >src/c", "src/c"),
        ("printf '[core]\\nhooksPath = src # ours' >>.git/config", f"{RUNS} >src/pre-push", "src/pre-push"),
        ("true", "git init -q src; echo ../.. >src/.git/commondir", "src/.git/commondir"),
        ("true", "mkdir .git/rebase-merge; echo x/e >.git/rebase-merge/strategy", ".git/rebase-merge/strategy"),
        ("mkdir f; cp .git/HEAD f; git config -f f/config core.pager x", "mkdir f/objects f/refs", "f/objects"),
        (
            "mkdir -p .git/modules/plain; git config -f .git/modules/plain/config core.pager x",
            f"(cd .git/modules; {BARE})",
            ".git/modules/plain/HEAD",
        ),
        ("git clone -q --bare . o.git", "rm o.git/packed-refs", "o.git/packed-refs"),
        ("git config include.path ../shared", "git config -f shared core.pager x", "shared"),
        ("git config filter.x.clean './src/c %f'", f"{RUNS} >src/c", "src/c"),
    ],
)
def test_what_the_hosts_git_would_run_is_left_out_unless_it_is_named(client, repository, outside, inside, path):
    on_host(repository, outside)
    box, before = start(client, repository), tree_of(repository).get(path)
    out(box, f"{inside}; echo mine >b")
    assert f"/src/{path}" not in [change.path for change in box.diff("/src")]
    for only in (None, ["."], [path.partition("/")[0]] if path.startswith(".git/") else None):
        assert f"/src/{path}" in [each.path for each in box.apply_changes("m", only).left_out]
        assert tree_of(repository).get(path) == before and (repository / "b").read_text() == "mine\n"
    assert box.apply_changes("m", [path]).left_out == [] and tree_of(repository).get(path) != before


def test_everyday_settings_are_applied(box, repository):
    out(box, "git remote add origin https://example.invalid/x.git; git config user.name 'Some One'")
    out(
        box,
        "git checkout -qb side --track main; git worktree add -q --detach .git/../wt; rm -rf wt; git worktree prune",
    )
    assert box.apply_changes("m").left_out == []
    assert on_host(repository, "git config user.name; git config branch.side.merge") == "Some One\nrefs/heads/main\n"


def test_what_git_ignores_can_be_left_out(client, repository):
    on_host(repository, "mkdir build; touch build/old src/old.log kept.log; git add -f kept.log")
    box = start(client, repository, ignore=["*.swp"])
    out(box, "touch build/new x.log a.swp; echo mine >kept.log; mkdir venv; echo '*' >venv/.gitignore; rm -r src")
    on_host(repository, "echo theirs >x.log")
    review = box.review_changes("m", skip_ignored=True)
    assert ([each.path for each in review.changes], review.ignored) == (["/src/kept.log", "/src/src/c"], 5)
    box.apply_changes("m", skip_ignored=True)
    assert on_host(repository, "ls . build src | xargs") == ".: a b build kept.log src x.log build: old src: old.log\n"
    box.apply_changes("m", ["build/new"], skip_ignored=True)
    assert (repository / "build/new").exists()


PATCH_STEPS = [
    "rm -rf {p}", "chmod +x {p}", "rm -rf {p}; ln -s 'some where' {p}", "rm -rf {p}; touch {p}", "mv -T {p} {q}",
    "printf 'no end' >>{p}", "rm -rf {p}; head -c 999 /dev/urandom >{p}", r"printf 'x\r\ny\377\n\033[0m' >>{p}",
    "rm -rf {p}; mkdir {p}; seq 9 >{p}/f", "sed -i '3d; 700s/$/x/; 2900,2910d' {p}", "tac long >{p}.new",
    r"printf '\0' >>{p}",
]  # fmt: skip
PATCH_PATHS = ["a", "src", "src/c", "long", "long", "'with space'", "'é\"\\'", "$'t\\tab\\nline\\377'", "link", "empty"]


@pytest.mark.parametrize("seed", range(10))
def test_git_apply_turns_a_patch_into_what_an_apply_writes(client, repository, scratch, seed):
    on_host(repository, "seq 3000 >long; ln -s a link; touch empty 'with space'; cp -a . ../patched")
    chance, box = random.Random(seed), start(client, repository)
    steps = [
        chance.choice(PATCH_STEPS).format(p=chance.choice(PATCH_PATHS), q=chance.choice(PATCH_PATHS)) for _ in range(12)
    ]
    box.run("\n".join([*steps, "git add -A; git commit -qm more"]))
    (scratch / "patch").write_bytes(box.patch("m"))
    box.apply_changes("m")
    listing = "git add -A; git ls-files -s"
    assert on_host(scratch / "patched", f"git apply --whitespace=nowarn ../patch; {listing}") == on_host(
        repository, listing
    )


def test_the_cli_sums_up_commits_and_keeps_them_out_of_the_patch(daemon, box, repository):
    out(box, f"{commit('x')}; echo mine >a; touch .git/hooks/post-merge")
    on_host(repository, "echo theirs >a")
    short = out(box, "git rev-parse --short=7 HEAD").strip()
    listed, patch = daemon.cli("diff", box.id, "/src"), daemon.cli("diff", "-p", box.id)
    summary = f"branch main: 1 new commit\n  {short} x\n"
    assert listed.stdout == f"M /src/a (in conflict with the host's)\nA /src/x\n{summary}"
    assert "left out /src/.git/hooks/post-merge, since git would run it" in listed.stderr
    assert patch.stdout == "diff --git a/x b/x\nnew file mode 100644\n--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+x\n"
    assert summary in patch.stderr and "the host has changed them too: /src/a" in patch.stderr
    assert "--skip-conflicts" in daemon.cli("apply", box.id).stderr
    assert daemon.cli("apply", box.id, "--skip-conflicts").stdout == f"1 added, 0 modified, 0 deleted\n{summary}"
    assert "kept as the capsule has it: /src/a" in daemon.cli("sync", box.id).stdout
    assert daemon.cli("sync", box.id, "--prefer-host", "a").stdout == "0 added, 1 modified, 0 deleted\n"
