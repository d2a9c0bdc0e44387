"""The messages between the daemon and its workers: both sides agree on them, and each request has a handler."""

import errno
import json
import os
import socket
import subprocess
import sys
import typing

import msgspec
import pytest

from capsule_client.wire.results import CleanedChild
from capsuled.link import (
    build_messages,
    checkpoint_messages,
    file_messages,
    helper_messages,
    init_messages,
    launcher_messages,
    layer_messages,
    mount_messages,
    overlay_messages,
    system_messages,
)
from capsuled.link import events as sent
from capsuled.link.failures import Failure
from capsuled.link.network_messages import BECOME_GATEWAY
from capsuled.link.ops import Op
from capsuled.link.packets import receive_packet, send_packet
from capsuled.linux.idmap import IdMap
from capsuled.sandbox import events as decoded
from capsuled.workers.accounts import resolve
from capsuled.workers.helpers.serve import HelperSession, capsule_handlers
from capsuled.workers.identity import Identities
from capsuled.workers.launcher.boot import boot_handlers
from capsuled.workers.launcher.server import ForkServer
from capsuled.workers.privilege import HOST_ROOT
from capsuled.workers.serving import Link, Request

EVENTS = {typing.get_args(each.__annotations__["op"])[0]: each for each in typing.get_args(sent.WorkerEvent.__value__)}
STRUCTS = {each.__struct_config__.tag: each for each in typing.get_args(decoded.AnyEvent)}
PARTS = {
    sent.ProblemReport: decoded.Problem,
    sent.SpawnReport: decoded.SpawnFailure,
    sent.CleanupReport: decoded.Cleanup,
    sent.ChildReport: CleanedChild,
}
# An init's server as an ordinary process, with no sandbox around it. It is never asked to start or signal anything.
BARE_INIT = """
import os, socket, sys
from capsuled.linux.idmap import IdMap
from capsuled.workers.identity import Identities
from capsuled.workers.init.server import Init
from capsuled.workers.sealing import forbid_imports
from capsuled.workers.serving import Link
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind("")
forbid_imports()
Init(Identities(IdMap([(0, 0, 1)])), os.open("/dev/null", os.O_RDWR)).serve(Link(int(sys.argv[1])), listener)
"""


def declared(module):
    return sorted(each.name for each in vars(module).values() if isinstance(each, Op))


def samples(kind):
    """Return values of a type, among them one for each of its alternatives."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if typing.is_typeddict(kind):
        options = {name: samples(each) for name, each in typing.get_type_hints(kind).items()}
        full = {name: values[0] for name, values in options.items()}
        least = {name: full[name] for name in kind.__required_keys__}
        return [full, least, *(full | {name: value} for name, values in options.items() for value in values[1:])]
    if origin is typing.Literal:
        return list(arguments)
    if origin is typing.Union:
        return [value for each in arguments for value in samples(each)]
    if origin is list:
        return [[value] for value in samples(arguments[0])]
    return [{int: 1, str: "text", bool: True, object: [1], type(None): None}[kind]]


def receive(link):
    header, data, _ = receive_packet(link)
    return json.loads(header), bytes(data)


def send(link, fields, data=b"", fds=()):
    send_packet(link, json.dumps(fields).encode() + b"\n" + data, fds)


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        yield ours, theirs


@pytest.fixture
def link(pair):
    link = Link(os.dup(pair[1].fileno()))
    with link.socket:
        yield link


@pytest.fixture
def init(pair):
    """The link to an init that has greeted us, and its `hello`."""
    ours, theirs = pair
    with subprocess.Popen([sys.executable, "-c", BARE_INIT, str(theirs.fileno())], pass_fds=[theirs.fileno()]):
        theirs.close()
        with ours:
            hello, _ = receive(ours)
            assert receive(ours)[0] == {"op": "ready"}
            yield ours, hello


def test_workers_send_the_events_that_the_daemon_knows():
    assert EVENTS.keys() == STRUCTS.keys()


@pytest.mark.parametrize(("ours", "theirs"), [*((EVENTS[name], STRUCTS[name]) for name in EVENTS), *PARTS.items()])
def test_both_sides_have_the_same_fields_and_types(ours, theirs):
    assert ours.__annotations__.keys() - {"op"} == set(theirs.__struct_fields__)
    for sample in samples(ours):
        again = json.loads(msgspec.json.encode(msgspec.json.decode(json.dumps(sample), type=theirs)))
        assert again.items() >= sample.items()


def test_each_request_to_the_launcher_has_a_handler(link):
    assert sorted([*boot_handlers().by_name, *ForkServer(link).handlers.by_name]) == declared(launcher_messages)


def test_each_request_to_a_helper_has_a_handler():
    session = HelperSession(HOST_ROOT, set())
    modules = build_messages, checkpoint_messages, file_messages, helper_messages, layer_messages, mount_messages
    names = [name for module in (*modules, overlay_messages, system_messages) for name in declared(module)]
    names = sorted([*names, BECOME_GATEWAY.name])
    for name in names:
        session.load_group(name.partition(".")[0])
    inside = capsule_handlers(Identities(IdMap([(0, 0, 1)])))
    assert sorted([*session.handlers.by_name, *inside.by_name]) == names


def test_a_helper_serves_no_file_call_before_it_has_entered_a_capsule(pair, link, tmp_path):
    fields = {"user": "0", "deny_root": False, "path": str(tmp_path / "new")}
    Request(link, fields, b"", [], file_messages.MKDIR.name, 1).serve(HelperSession(HOST_ROOT, set()).handle)
    assert receive(pair[0])[0]["error"]["kind"] == "unsupported"
    assert not (tmp_path / "new").exists()


def test_an_init_lists_each_declared_request_and_all_that_the_first_release_had(init):
    _, hello = init
    assert hello["version"] == 1
    assert sorted(hello["ops"]) == declared(init_messages)
    assert set(hello["ops"]) >= init_messages.FIRST_OPS


@pytest.mark.parametrize("wants_reply", [True, False])
def test_an_init_outlives_an_unknown_request_and_closes_its_descriptors(init, wants_reply):
    link, _ = init
    reading, writing = os.pipe()
    send(link, {"op": "novel", "n": 1} if wants_reply else {"op": "novel"}, fds=[writing])
    os.close(writing)
    if wants_reply:
        assert receive(link)[0]["error"]["kind"] == "unsupported"
    send(link, {"op": "variables", "n": 2})
    assert receive(link)[0] == {"op": "reply", "n": 2, "value": {}}
    with open(reading, "rb") as pipe:
        assert pipe.read() == b""


def test_an_init_gives_back_the_shells_that_it_was_given_and_keeps_them_after_bad_bytes(init):
    link, _ = init
    saved = {
        "directory": "/caf\udce9",
        "status": 3,
        "umask": 0o27,
        "arguments": "-- a",
        "definitions": "alias a=b",
        "tracing": "x",
        "variables": {"A": ['declare -x A="1"\n', "1", True]},
        "default_limits": {"S": {"n": "1024"}, "H": {}},
    }
    send(link, {"op": "setShells", "n": 1}, json.dumps({"main": saved}).encode())
    assert "error" not in receive(link)[0]
    send(link, {"op": "setShells", "n": 2}, b"{")
    assert "error" in receive(link)[0]
    send(link, {"op": "shells", "n": 3})
    assert json.loads(receive(link)[1]) == {"main": saved}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (Failure("no", "denied", field="asHostRoot"), decoded.Problem("no", "denied", None, "asHostRoot")),
        (OSError(errno.ENOENT, "Missing", "/a"), decoded.Problem("/a: Missing", None, "ENOENT")),
        (KeyError("a"), decoded.Problem("KeyError('a')", "internal")),
    ],
)
def test_an_exception_in_a_handler_becomes_the_reply(pair, link, error, expected):
    def fail(request):
        raise error

    Request(link, {}, b"", [], "any", 7).serve(fail)
    assert decoded.decode_event(receive_packet(pair[0])[0]).error == expected


@pytest.mark.parametrize("user", ["missing", "root:missing"])
def test_an_unknown_user_or_group_names_its_field(user):
    with pytest.raises(Failure) as caught:
        resolve(user, [], [])
    assert caught.value.field == "user"


def modules_loaded_by(name):
    code = f"import sys; sys.path += {sys.path!r}; import {name}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True).split())


def test_the_launcher_loads_no_heavy_module():
    heavy = {"tarfile", "subprocess", "hashlib", "stringzilla", "concurrent.futures"}
    assert not modules_loaded_by("capsuled.workers.launcher.server") & heavy


def test_the_init_imports_only_the_standard_library_and_the_workers_packages():
    names = modules_loaded_by("capsuled.workers.init.setup") - {"__main__", "capsuled"}
    others = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {".".join(name.split(".")[:2]) for name in others} == {"capsuled.workers", "capsuled.link", "capsuled.linux"}
