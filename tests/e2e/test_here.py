"""`capsule here`, for a person with tools and credentials in their home."""

import json
import os
import pty
import subprocess

import pytest

from servers import serving
from support import BIN, make_tree, marker, need, on_host, processes

PRIVATE = "hunter2-private"
HOME = {
    ".gitconfig": f'[user]\nname = "Some \\"One"\nemail = one@example.invalid\n[github]\ntoken = {PRIVATE}\n',
    ".config/git/ignore": "*.swp\n.env.local\n",
    ".cargo/bin/cargo": "#!/bin/sh\nexec cat ~/.rustup/toolchains/stable/version\n",
    ".rustup/toolchains/stable/version": "rust\n",
    "conda/bin/conda": "#!/bin/sh\nexec cat ~/conda/envs/e/version\n",
    "conda/conda-meta/history": "",
    "conda/envs/e/version": "conda\n",
    ".local/share/tools/t/pyvenv.cfg": "",
    ".local/share/tools/t/bin/tool": "#!/bin/sh\nexec cat ~/.local/share/tools/t/lib/version\n",
    ".local/share/tools/t/lib/version": "tool\n",
    ".local/share/app/versions/1": "#!/bin/sh\necho app\n",
    "pythons/3/lib/python3.99/os.py": "python\n",
    "pythons/3/bin/python": "#!/bin/sh\nexec cat ~/pythons/3/lib/python3.99/os.py\n",
    "other/bin/script": "#!/bin/sh\necho script\n",
    "work/repo/a": "one\n",
    "work/repo/src/c": "one\n",
    "work/repo/.gitignore": ".venv/\n.env\n",
    "work/repo/.env.example": "KEY=\n",
}
CREDENTIALS = """
    .ssh/id .netrc .cargo/credentials.toml conda/.condarc conda/envs/e/pip.conf .local/share/app/token other/notes
    .local/share/keyrings/login .local/bin/.env work/sibling/f work/repo/.env work/repo/src/.env.local
""".split()
SETUP = """
chmod +x .cargo/bin/* conda/bin/* .local/share/tools/t/bin/* .local/share/app/versions/* pythons/3/bin/* other/bin/*
ln -s ../share/tools/t/bin/tool .local/bin/tool; ln -s $PWD/.local/share/app/versions/1 .local/bin/app
mkdir -p work/repo/.venv/bin; touch work/repo/.venv/pyvenv.cfg; ln -s $PWD/pythons/3/bin/python work/repo/.venv/bin
cd work/repo; git init -qb main; git add a src/c .gitignore .env.example; git commit -qm first
"""


class Person:
    def __init__(self, daemon, folder):
        need("git")
        self.daemon = daemon
        self.home = make_tree(folder / "home", HOME | dict.fromkeys(CREDENTIALS, PRIVATE), daemon.uid or None)
        self.repository = self.home / "work/repo"
        on_host(self.home, SETUP)
        folders = [".", ".cargo/bin", "conda/bin", ".local/bin", "other/bin", "work"]
        path = ":".join([*(os.path.normpath(self.home / each) for each in folders), "/usr/bin", "/bin"])
        self.environment = {"HOME": str(self.home), "PATH": path, "TOKEN": PRIVATE, "TERM": "xterm"}
        self.environment |= {"CAPSULED_SOCKET": str(daemon.socket), "PYTHONDONTWRITEBYTECODE": "1"}

    def start(self, *words, cwd=None, **options):
        argv = [*self.daemon.prefix, BIN / "capsule", *map(str, words)]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen(argv, cwd=cwd or self.repository, env=self.environment, text=True, **options)

    def attempt(self, *words, **options):
        with self.start(*words, **options) as process:
            return subprocess.CompletedProcess(words, None, *process.communicate()), process.returncode

    def __call__(self, *words, **options):
        done, status = self.attempt(*words, **options)
        assert status == 0, done.stderr
        self.said = done.stderr
        return done.stdout

    def refusal(self, *words, **options):
        done, status = self.attempt(*words, **options)
        assert status == 125 and PRIVATE not in done.stdout + done.stderr
        return done.stderr

    def here(self, text, *words, **options):
        return self("here", *words, "-c", text, **options)


@pytest.fixture
def person(daemon, scratch):
    return Person(daemon, scratch)


@pytest.fixture
def any_person(any_daemon, scratch):
    return Person(any_daemon, scratch)


def test_the_callers_tools_work_and_no_credential_comes_along(any_person):
    person, home = any_person, any_person.home
    shown = person.here(
        "pwd; cargo; conda; tool; app; script; ../.venv/bin/python; git config user.name; echo ~ $TERM",
        cwd=person.repository / "src",
    )
    assert shown == f'{person.repository}/src\nrust\nconda\ntool\napp\nscript\npython\nSome "One\n{home} xterm\n'
    assert "hidden: ../.env, .env.local" in person.said
    assert person.here(f"env | grep {PRIVATE}; grep -rls {PRIVATE} ~; ls -A . /sys/class/net | xargs") == (
        ".: .env.example .git .gitignore .venv a src /sys/class/net: lo\n"
    )
    person.here(
        "! touch ~/.cargo/bin/x ~/.rustup/x 2>/dev/null; mkdir ~/.cargo/registry ~/.cache; echo kept >~/.cache/f"
    )
    assert person.here("cat ~/.cache/f") == "kept\n" and not (home / ".cache").exists()


def test_a_credential_that_turns_up_or_is_replaced_in_a_toolchain_is_covered_too(person):
    person.here("true")
    on_host(person.home, f"echo {PRIVATE} >new; cp new conda/.netrc; mv new conda/.condarc")
    assert person.here("cat ~/conda/.netrc ~/conda/.condarc; conda") == "conda\n"


def test_a_strangers_project_cannot_lead_to_the_callers_files(person):
    on_host(person.home, "git init -q secret; mkdir -p stranger/v/bin; cd stranger; touch v/pyvenv.cfg")
    on_host(
        person.home / "stranger",
        "ln -s $PWD/../.ssh/id v/bin/python; echo 'gitdir: ../secret/.git' >.git; ln -s ../.netrc link",
    )
    assert person.here("cat link v/bin/python; ls ~/secret/.git; echo end", cwd=person.home / "stranger") == "end\n"


def test_the_home_folder_and_those_above_it_are_refused(person):
    on_host(person.home, "git init -q")
    for folder in (person.home, person.home.parent, "/"):
        assert "your home folder" in person.refusal("here", "-c", "cat .netrc", cwd=folder)
    assert person.here("ls; ls ../repo 2>/dev/null || echo alone", cwd=person.home / "work/sibling") == "f\nalone\n"


def test_from_a_change_to_its_review_and_apply(any_person):
    person, repository = any_person, any_person.repository
    person.here("git mv src lib; git commit -qm moved; echo mine >a; touch .venv/package a.swp")
    on_host(repository, "echo theirs >b")
    assert person.here("cat b") == "theirs\n"
    short = person.here("git rev-parse --short=7 HEAD").strip()
    assert person("diff") == f"M a\nA lib\nA lib/c\nD src/c\nbranch main: 1 new commit\n  {short} moved\n"
    assert "left out 3 changes to what git ignores" in person.said
    assert "A .venv/package\n" in person("diff", "--all")
    assert "5 unapplied changes" in person.refusal("rm")
    person("apply", "--only", "../a", cwd=repository / "src")
    assert on_host(repository, "cat a; git log --format=%s") == "mine\nfirst\n"
    person("apply")
    assert on_host(repository, "git status --short; ls -A src") == " M a\n?? b\n?? src/\n.env.local\n"
    assert "unapplied" in person.refusal("rm", "--all")
    person("rm")
    assert "has no capsule" in person.refusal("diff") and not (repository / ".venv/package").exists()


@pytest.mark.parametrize("kind", ["worktree", "submodule"])
def test_commits_in_a_linked_worktree_or_a_submodule_reach_the_host(any_person, kind):
    person, checkout = any_person, any_person.repository / "inner"
    on_host(
        person.repository,
        "git worktree add -q inner"
        if kind == "worktree"
        else "git -c protocol.file.allow=always submodule -q add ./ inner",
    )
    for number, top in enumerate([checkout, person.repository]):
        person.here(f"cd {checkout}; echo {number} >a; git commit -qam {number}", cwd=top)
        assert "1 new commit" in person("diff", cwd=top)
        person("apply", cwd=top)
        assert on_host(checkout, "git log -1 --format=%s; git status --short") == f"{number}\n"
    assert person.here("git log -1 --format=%s; git status --short", cwd=checkout) == "1\n"


def test_what_one_call_asks_for_does_not_linger(person):
    with (person.home / ".netrc").open() as value:
        person("secret", "set", "lingering", stdin=value)
    with serving(person.repository) as port:
        look = "cat .env /keys/id /mnt/secrets/* | wc -c; echo ${TOKEN:+set};"
        look += f"curl -sf -o /dev/null 127.0.0.1:{port} && echo reached; true"
        more = [
            "--show",
            ".env",
            "-v",
            "~/.ssh:/keys",
            "--secret",
            "lingering",
            "-e",
            "TOKEN",
            "--allow",
            f"127.0.0.1:{port}",
        ]
        for _ in range(2):
            assert (
                person.here(f"sleep {(seconds := marker())} >/dev/null 2>&1 & {look}", *more)
                == f"{3 * len(PRIVATE)}\nset\nreached\n"
            )
            assert person("exec", person("ls", "-q").strip(), "-c", look) == person.here(look) == "0\n\n"
            assert not processes("sleep", seconds)
    person("secret", "rm", "lingering")


def test_nor_does_it_if_that_call_was_killed(person):
    seconds = marker()
    with person.start("here", "--show", ".env", "--hide", "a", "-c", f"cat .env; echo; sleep {seconds}") as call:
        call.stdout.readline()
        assert "a call is running" in person.refusal("rm")
        call.kill()
    assert person.here("cat .env a; true") == "one\n" and not processes("sleep", seconds)


def test_what_was_hidden_stays_so_until_the_person_says_otherwise(person):
    (person.repository / "capsule.toml").write_text('hide = ["src/c", "/a"]')
    assert person.here("ls .. .", cwd=person.repository / "src") == ".:\n\n..:\ncapsule.toml\nsrc\n"
    person.here(": >capsule.toml; : >.gitignore; git init -q src")
    person("apply")
    assert person.here("cat a .env src/c src/.env.local; true") == ""
    person("trust")
    assert person.here("cat a .env; true") == "one\n"


def test_logins_in_gits_config_stay_outside_and_are_never_lost(person):
    on_host(
        person.repository,
        f"git remote add o https://me:{PRIVATE}@example.invalid/x; git config http.extraHeader {PRIVATE}",
    )
    config = (person.repository / ".git/config").read_text()
    assert person.here(f"grep -r {PRIVATE} .git; git remote get-url o") == "https://example.invalid/x\n"
    assert person("diff") == ""
    person.here("git config user.name other")
    person("apply")
    assert "has a login" in person.said and (person.repository / ".git/config").read_text() == config


def test_a_shown_file_that_the_capsule_changed_is_neither_lost_nor_left_in_sight(person):
    person.here("echo more >>.env", "--show", ".env")
    assert "cannot hide .env" in person.refusal("here", "-c", "cat .env")
    person("apply", "--only", ".env")
    assert person.here("ls -A | grep -cx .env; true") == "0\n" and (person.repository / ".env").read_text().endswith(
        "more\n"
    )


def test_calls_run_at_once_but_only_with_the_same_access(person):
    calls = [person.start("here", "--show", ".env", "-c", "echo up; cat", stdin=subprocess.PIPE) for _ in range(3)]
    assert [call.stdout.readline() for call in calls] == ["up\n"] * 3 and len(person("ls", "-q").split()) == 1
    assert "other --hide or --show" in person.refusal("here", "-c", "cat .env")
    calls.pop().communicate()
    assert person.here("cat .env", "--show", ".env") == PRIVATE
    for call in calls:
        call.communicate()
    assert person.here("cat .env; true") == ""


def test_a_project_keeps_its_capsule_through_its_end_and_through_other_limits(any_person):
    person = any_person
    person.here("echo kept | tee ~/f .venv/f")
    id = person("ls", "-q")
    person("stop", id.strip())
    on_host(person.home, "rm -r other")
    assert person.here("cat ~/f .venv/f") == "kept\nkept\n"
    assert person.attempt("here", "--deny", "cat *", "--", "cat", "a")[1] == 126
    assert person("here", "--", "cat", "a") == "one\n" and person("ls", "-q") == id
    assert "another --image" in person.refusal("here", "--image", "other", "--", "true")


def test_on_a_terminal_it_opens_a_shell_and_then_mentions_the_changes(person):
    ours, theirs = pty.openpty()
    with (
        person.start("here", stdin=theirs, stdout=theirs, stderr=theirs) as call,
        open(ours, "r+b", buffering=0) as terminal,
    ):
        shown = b""
        for wanted, typed in ((b"$ ", b"test -t 0 && touch new; exit 3\n"), (b"1 change to review", b"")):
            while wanted not in shown:
                shown += terminal.read(4096)
            terminal.write(typed)
        assert call.wait() == 3
    os.close(theirs)


@pytest.mark.parametrize(
    "line",
    [
        'mounts = ["~/.ssh:/keys"]', 'allow = "example.invalid"', 'network = "full"', 'env = ["TOKEN"]',
        'show = [".env"]', 'hide = ["!.env"]', 'env_file = ".env"', 'secrets = ["x"]', 'user = "root"',
        'memory = "1000T"', 'image = "mine"',
    ],
)  # fmt: skip
def test_a_file_that_widens_the_sandbox_needs_trust(person, line):
    (person.repository / "capsule.toml").write_text(line)
    assert "capsule trust" in person.refusal("here", "--", "true") and person("ls", "-aq") == ""


def test_trust_is_for_that_very_content_and_where_its_paths_lead(person):
    file = person.repository / "capsule.toml"
    on_host(person.repository, "mkdir data; echo data >data/id")
    file.write_text(text := 'mounts = ["./data:/data"]\n')
    assert text in person("trust") and person.here("cat /data/id", cwd=person.repository / "src") == "data\n"
    file.write_text(f"{text}# more\n")
    assert "capsule trust" in person.refusal("here", "--", "true")
    file.write_text(text)
    on_host(person.repository, "rm -r data; ln -s ../../.ssh data")
    assert "capsule trust" in person.refusal("here", "-c", "cat /data/id")
    assert f"leads to {person.home}/.ssh" in person("trust")


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 125)])
def test_trust_asks_first_on_a_terminal(person, answer, status):
    (person.repository / "capsule.toml").write_text('show = [".env"]')
    ours, theirs = pty.openpty()
    os.write(ours, answer.encode())
    assert person.attempt("trust", stdin=theirs)[1] == person.attempt("here", "--", "true")[1] == status
    os.close(ours), os.close(theirs)


def test_the_file_and_an_env_file_take_values_as_people_type_them(person):
    text = '\ufeffhide = "a"\r\ntimeout = "1h"\r\nmemory = "512M"\r\n[env]\r\nA = "-x y"\r\nB = 2\r\nC = true\r\n'
    text = text if person.daemon.info.features["memoryLimit"] else text.replace("memory", "#")
    variables = '\ufeff# note\r\nexport D="two\nlines"\r\n\r\nE = $B # not expanded\r\nB=3\r\nF=file'
    (person.repository / "capsule.toml").write_text(text, newline="")
    (person.home / "vars").write_text(variables, newline="")
    shown = person.here('echo "$A|$B|$C|$D|$E|$F"; ls', "-e", "F=flag", "--env-file", person.home / "vars")
    assert shown == "-x y|3|true|two\nlines|$B|flag\ncapsule.toml\nsrc\n"
    assert json.loads(person("ls", "--json"))[0]["limits"]["memoryBytes"] in (None, 512 * 2**20)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"alow = []", "no key `alow`"),
        (b'timeout = "soon"', "`timeout`: 'soon' is not a duration"),
        (b'memory = "lots"', "'lots' is not a size"),
        (b"hide = [[1]]", "`hide` takes a value or a list"),
        (b"hide = a", "line 1"),
        ("hide = 'a'".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(person, content, named):
    (person.repository / "capsule.toml").write_bytes(content)
    assert named in person.refusal("here", "--", "true")


def test_a_bad_env_file_names_the_line_and_not_its_text(person):
    (person.home / "vars").write_text(f"A=1\n\nnot a name={PRIVATE}\n")
    assert "line 3 of" in person.refusal("run", "--env-file", person.home / "vars", "--", "true")
