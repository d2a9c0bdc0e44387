"""The Dockerfile language, its patterns and images' names, with no daemon."""

import contextlib

import msgspec
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from capsule_client import InvalidParams
from capsuled.builds.dockerfile.words import Expander
from capsuled.builds.planning import Planner
from capsuled.images.catalog import Image
from capsuled.images.names import long_form, spellings
from capsuled.images.oci_config import OciConfig, from_oci, to_oci
from capsuled.workers.helpers.building.patterns import Position
from capsuled.workers.helpers.building.placing import changed_mode


def plan(text, target=None, **arguments):
    async def find_image(name):
        asked.append(name)
        return Image([], False, 0, "root", "/", {"PATH": "/bin"})

    asked = []
    stage = trio.run(Planner(text, arguments, (), find_image).plan, target)
    stage.asked = asked
    return stage


@pytest.mark.parametrize(
    ("text", "expanded"),
    {
        "$A-${A}b $Ab": "a.b.c-a.b.cb ",
        """'$A' "$A" \\$A "\\$\\x" $""": "$A a.b.c $A $\\x $",
        "${EMPTY:-d}|${EMPTY-d}|${NONE-${A}}": "d||a.b.c",
        "${EMPTY:+y}|${EMPTY+y}|${NONE+y}": "|y|",
        "${A#*.}|${A##*.}|${A%.*}|${A%%.*}|${A#\\*}": "b.c|c|a.b|a|a.b.c",
        "${A/./-}|${A//./-}|${A/b*/}": "a-b.c|a-b-c|a.",
    }.items(),
)
def test_what_words_expand_to(text, expanded):
    assert Expander().word(text, {"A": "a.b.c", "EMPTY": ""}) == expanded


def test_the_scopes_of_arguments_and_variables():
    text = """
    ARG BASE=one OUTER=outer UNSEEN=x
    FROM $BASE AS first
    ARG OUTER GIVEN=default TARGETOS
    ENV A=1 B=${A:-old} GONE=x
    ENV --unset GONE
    ENV LONG two  words
    FROM unused
    FROM First
    RUN true
    """
    stage = plan(text, BASE="two", GIVEN="given", UNDECLARED="x")
    variables = {"PATH": "/bin", "A": "1", "B": "old", "LONG": "two  words"}
    assert stage.steps[0].action.variables == variables | {"OUTER": "outer", "GIVEN": "given", "TARGETOS": "linux"}
    assert (stage.settings.variables, stage.asked) == (variables, ["two"])


def test_settings_go_to_an_oci_config_and_back():
    text = """FROM base AS a
    CMD ["inherited"]
    FROM a
    SHELL ["bash", "-c"]
    ENTRYPOINT run it
    LABEL "a b"=c
    EXPOSE 80 53/UDP 90-91
    VOLUME ["/data"]
    STOPSIGNAL INT
    WORKDIR /a/../b
    WORKDIR c
    HEALTHCHECK --interval=1m30s --retries=2 CMD check it
    ONBUILD RUN later"""
    settings = plan(text).settings
    assert (settings.entrypoint, settings.command, settings.directory) == (["bash", "-c", "run it"], [], "/b/c")
    assert settings.ports == ["53/udp", "80/tcp", "90/tcp", "91/tcp"]
    config = to_oci(settings)
    assert config["Healthcheck"] == {"Test": ["CMD-SHELL", "check it"], "Interval": 90 * 10**9, "Retries": 2}
    assert from_oci(msgspec.convert(config, OciConfig)) == settings


CLEAN = "FROM base\nRUN a \\\n  # within\n\n  b\nRUN <<-END\n\tc $X\n\tEND\n"
CLEAN += 'RUN cat <<A <<"B"\n1\nA\n2\nB\nRUN echo "<<no"\n'


@pytest.mark.parametrize(
    "text",
    [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace("\\\n", "\\ \t\n").replace("RUN", "run").rstrip()],
)
def test_a_file_as_people_save_it(text):
    scripts = [step.action.argv[-1] for step in plan(text).steps]
    assert scripts == ["a   b", "c $X\n", 'cat <<A <<"B"\n1\nA\n2\nB', 'echo "<<no"']


def test_another_escape_character():
    assert plan("# escape=`\nFROM base\nENV A=c:\\d `\n B=`$A").settings.variables == {
        "PATH": "/bin",
        "A": "c:\\d",
        "B": "$A",
    }


@pytest.mark.parametrize(
    ("line", "named"),
    {
        "RNU x": "did you mean RUN",
        "RUN --mount=type=ssh x": "type ssh",
        "RUN --mount=type=cache,target=/a,from=b x": "`from`",
        "RUN --mount=type=secret,id=a,required x": "is required",
        "RUN --network=host x": "host",
        "RUN --security=insecure x": "insecure",
        "RUN --device=a x": "--device",
        "RUN <<END": "no line ends",
        "COPY a": "a source and a destination",
        "COPY --from=0 a b": "depends on itself",
        "COPY --chmod=9 a b": "--chmod",
        "COPY https://a.test/b c": "use ADD",
        "ADD git@a.test:b.git c": "git repository",
        "ENV A": "NAME=VALUE",
        "ENV A=${B:?give-B}": "give-B",
        "ENV A='open": "never closed",
        "EXPOSE http": "not a port",
        "CMD [1]": "only strings",
        "ONBUILD FROM a": "cannot follow",
        "FROM --platform=windows/sparc a": "platform",
        "ENV A=" + "${A:-" * 99: "nested",
    }.items(),
)
def test_a_mistake_is_named_with_its_line(line, named):
    with pytest.raises(InvalidParams, match="line 3: ") as raised:
        plan(f"FROM base\n\n{line}\n")
    assert named in str(raised.value)


def test_variables_cannot_grow_without_end():
    with pytest.raises(InvalidParams, match="32 MiB"):
        plan("FROM base\nENV A=x\n" + "ENV A=$A$A\n" * 60)


pieces = st.sampled_from(
    [*"\n\\ '\"$={}[],:#%/*-aA1", "<<", "--", "--mount=", "--from=", "\nRUN ", "\nCOPY ", "\nENV ", "\nONBUILD "]
)


@given(st.lists(pieces, max_size=20))
def test_any_text_is_planned_or_refused(parts):
    with contextlib.suppress(InvalidParams):
        assert plan("FROM base\nARG " + "".join(parts)).name == "0"


@pytest.mark.parametrize(
    ("patterns", "kept"),
    {
        "*.md": "a/b.md a/c/d.log x.log",
        "**/*.md\n!a/b.md": "a/b.md a/c/d.log x.log",
        "/a/\n# x.log": "r.md x.log",
        "*\n!a/c": "a/c/d.log",
        "**.log": "a/b.md r.md",
        "a/**\n[^a-r].log": "r.md",
        "!r.md\n?.md\n./a/*/": "x.log",
    }.items(),
)
def test_what_dockerignore_keeps(patterns, kept):
    top = Position.at_top(patterns.split("\n"))
    assert [
        path for path in ("a/b.md", "a/c/d.log", "r.md", "x.log") if not top.follow(path).is_excluded
    ] == kept.split()


def test_modes():
    changes = ["", "750", "+x", "go-r", "u=rwX,go=rX", "u+s"]
    assert [changed_mode(0o644, each, is_folder=False) for each in changes] == [
        0o644,
        0o750,
        0o755,
        0o600,
        0o644,
        0o4644,
    ]


def test_the_forms_of_a_name():
    same = ["python", "python:latest", "library/python", "docker.io/python", "index.docker.io/library/python:latest"]
    assert set(map(long_form, same)) == {"docker.io/library/python:latest"} and set(same[:4]) <= set(
        spellings("python")
    )
    assert spellings("localhost:5000/a") == ["localhost:5000/a", "localhost:5000/a:latest"]
    assert "python" not in spellings("python:3") + spellings("me/python")
