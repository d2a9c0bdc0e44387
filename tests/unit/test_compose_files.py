"""Reading compose files."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capsule_client import CapsuleError, InvalidParams, Unsupported
from capsule_client.compose import load_project
from capsule_client.compose.interpolation import interpolate
from capsule_client.compose.support import HONOURED, check_support
from capsule_client.compose.translating import Translator
from capsule_client.wire.images import ImageSettings
from support import make_tree

VARIABLES = {"SET": "v", "EMPTY": ""}


@pytest.fixture
def load(tmp_path):
    def run(text, files=(), **options):
        make_tree(tmp_path, {"compose.yaml": text, **dict(files)})
        return load_project(folder=tmp_path, **{"variables": VARIABLES, "name": "p"} | options)

    return run


def one(**keys):
    return load_project({"services": {"a": {"image": "i", **keys}}}, name="p", folder="/project", variables={})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$SET ${SET}x $$SET $NONE.", "v vx $SET ."),
        ("${EMPTY:-d} ${EMPTY-d} ${NONE-d}", "d  d"),
        ("${SET:+a} ${EMPTY:+a} ${EMPTY+a} ${NONE+a}", "a  a "),
        ("${NONE:-${NONE:-$SET}} ${SET:-${NONE:?unused}}", "v v"),
        ("5$ $(date) $1", "5$ $(date) $1"),
    ],
)
def test_interpolation(text, value):
    assert interpolate(text, VARIABLES, set()) == value


def test_files_are_merged_extended_and_included(load, tmp_path):
    main = """
    include: [other/compose.yaml]
    x-shared: &shared {environment: [A=1, SET, B=main]}
    services:
      a:
        <<: *shared
        extends: {file: other/base.yaml, service: base}
        ports: ["8080:80"]
        env_file: a.env
        volumes: ["./one:/data"]
        working_dir: /gone
    """
    override = "services: {a: {environment: {B: $FROM_FILE}, volumes: [./two:/data], working_dir: !reset null}}"
    files = {
        "compose.override.yaml": override,
        ".env": "FROM_FILE=dot\nSET=loses",
        "a.env": "A=loses\nC='$SET'\nD=$SET",
        "other/compose.yaml": "services: {b: {build: ., environment: {E: no, F: 22:22}}}",
        "other/base.yaml": "services: {base: {build: ./inner, ports: ['90']}}",
    }
    a, b = map(load(main, files).services.get, "ab")
    assert a["environment"] == {"A": "1", "SET": "v", "B": "dot", "C": "$SET", "D": "v"}
    assert (a["build"]["context"], b["build"]["context"]) == (f"{tmp_path}/other/inner", f"{tmp_path}/other")
    assert [port["target"] for port in a["ports"]] == [90, 80]
    assert [each["source"] for each in a["volumes"]] == [f"{tmp_path}/two"]
    assert "working_dir" not in a
    assert b["environment"] == {"E": "no", "F": "22:22"}


def test_a_file_saved_on_windows_reads_the_same(load):
    text, variables = "services:\n  a:\n    image: $NAME\n    command: |\n      sh -c 'x'\n", "NAME=i\n"
    saved = ["\ufeff" + each.replace("\n", "\r\n") for each in (text, variables)]
    assert load(saved[0], {".env": saved[1]}).model == load(text, {".env": variables}).model


def test_profiles(load):
    text = "services: {a: {image: i}, b: {image: i, profiles: [debug]}}"
    found = [list(load(text, **each).services) for each in ({}, {"profiles": ["debug"]}, {"services": ["b"]})]
    assert found == [["a"], ["a", "b"], ["a", "b"]]


LAUGHS = "x-0: &0 [a]\n" + "".join(f"x-{n}: &{n} [{f'*{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("services:\n  a: [", "compose.yaml, line 2"),
        ("services:\n  a: {}\n  a: {}", "line 3: a is there twice"),
        ("services: {a: {image: '${NONE:?say which}'}}", "services.a.image.*say which"),
        ("services: {a: {ports: [many]}}", "services.a.ports"),
        ("services: {a: {depends_on: [b]}, b: {depends_on: [a]}}", "depend on each other"),
        ("services: {a: {depends_on: [b]}}", "no service 'b'"),
        ("services: {a: {networks: [n]}}", "'n' is not among"),
        ("services: {a: {extends: a}}", "circle"),
        ("include: [compose.yaml]", "circle"),
        (LAUGHS, "more than 1,000,000 values"),
    ],
    ids=lambda each: each[:30],
)
def test_a_mistake_is_named(load, text, cause):
    with pytest.raises(InvalidParams, match=cause):
        load(text)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"privileged": True, "devices": ["/dev/kvm"]}, "a.privileged; services.a.devices"),
        ({"cap_add": ["CHOWN", "SYS_ADMIN"]}, r"cap_add \(SYS_ADMIN\)"),
        ({"volumes": ["/var/run/docker.sock:/s"]}, "docker.sock"),
        ({"ports": ["53/udp"]}, "udp"),
        ({"runtime": "runsc"}, "runsc"),
        ({"extra_hosts": ["h:host-gateway"]}, "host-gateway"),
        ({"comand": "x"}, "did you mean command"),
    ],
)
def test_what_cannot_be_honoured_is_named(keys, named):
    with pytest.raises(Unsupported, match=named):
        check_support(one(**keys), ["a"])


@pytest.mark.parametrize(
    ("keys", "argv"),
    [
        ({"init": True, "privileged": False, "runtime": "runc"}, ["entry", "usual"]),
        ({"command": "a 'b c'"}, ["entry", "a", "b c"]),
        ({"entrypoint": "own"}, ["own"]),
        ({"entrypoint": [""], "command": ["a"]}, ["a"]),
    ],
)
def test_the_main_process(keys, argv):
    check_support(project := one(**keys), ["a"])
    settings = ImageSettings(entrypoint=["entry"], command=["usual"])
    assert Translator(project, "p", [], False).options("a", "i", settings)["service"].command == argv


WORDS = st.sampled_from(
    "a 1 1:2 /a:/b 1m -1 = test source target type tmpfs size soft condition limits context".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.sampled_from(HONOURED), VALUES)
def test_any_value_is_read_or_refused_with_a_message(key, value):
    try:
        check_support(project := one(**{key: value}), list(project.services))
        for name in project.services:
            options = Translator(project, "p", [], False).options(name, "i", ImageSettings(command=["usual"]))
            assert options["service"].command
    except CapsuleError as error:
        assert str(error)
