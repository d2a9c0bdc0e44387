import json
import socket
import uuid

import jsonschema
import pytest

from capsuled.rpc import handlers, schemas  # noqa: F401
from capsuled.rpc.methods import METHODS
from support import ROOT, eventually, out

INFO = b'{"jsonrpc": "2.0", "id": 7, "method": "daemon.info"}'


@pytest.mark.parametrize(
    ("line", "code", "id"),
    [
        (b"{", -32700, None),
        (b'{"jsonrpc": 1, "id": 1', -32700, None),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "\xff"}', -32700, None),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "capsuleRuns.get", "params": {"capsuleId": "\xff"}}', -32700, 1),
        (rb'{"jsonrpc": "2.0", "id": 1, "method": "capsuleRuns.get", "params": {"capsuleId": "\ud800"}}', -32700, None),
        pytest.param(b"[" * 100_000, -32700, None, id="deep"),
        (b"[]", -32600, None),
        (b'{"jsonrpc": "2.0", "method": "daemon.info", "params": "bar"}', -32600, None),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "daemon.info", "params": 3}', -32600, 1),
        (b"3", -32600, None),
        (b'{"jsonrpc": "1.0", "id": "a", "method": "daemon.info"}', -32600, "a"),
        (b'{"jsonrpc": "2.0", "id": [], "method": "daemon.info"}', -32600, None),
        (b'{"jsonrpc": "2.0", "id": null, "method": "absent"}', -32601, None),
        (b'{"jsonrpc": "2.0", "id": 1.5, "method": "capsuleRuns.get", "params": ["x"]}', -32602, 1.5),
        pytest.param(b'{"x": "' + b"x" * 17_000_000 + b'"}', -32005, None, id="long"),
    ],
)
def test_a_bad_line_gets_an_error_and_the_connection_goes_on(daemon, line, code, id):
    with daemon.raw() as raw:
        answer = raw.say(line)
        assert (answer["error"]["code"], answer["id"]) == (code, id)
        assert raw.say(INFO)["id"] == 7


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"comand": "true"}, "comand"),
        ({}, "executable"),
        ({"executable": "true", "arguments": ["a\0"]}, "NUL character - at `$.arguments"),
        ({"command": "true", "variables": {"A\n": "1"}}, "shell identifier"),
        ({"command": "true", "variables": {"A": 1}}, "variables"),
        ({"command": "true", "retain": 2_000_001}, "retain"),
        ({"command": "true", "id": "1"}, "id"),
        ({"command": "true", "policyContext": json.loads('{"a":' * 70 + "1" + "}" * 70)}, "policyContext"),
    ],
)
def test_a_bad_parameter_is_named(daemon, capsule, params, named):
    with daemon.raw() as raw:
        error = raw.ask("commands.run", capsuleId=capsule.id, **params)["error"]
    assert error["code"] == -32602 and named in error["message"]


@pytest.mark.parametrize("params", [b"{}", b" { }", b"[]", b"[ ]", b"null"])
def test_empty_params_in_any_spelling(daemon, params):
    with daemon.raw() as raw:
        assert "result" in raw.say(b'{"jsonrpc": "2.0", "id": 1, "method": "daemon.info", "params": %b}' % params)


def test_batches_notifications_and_a_half_closed_connection(daemon, capsule):
    def run(text, **id):
        return {"jsonrpc": "2.0", "method": "commands.run", "params": {"capsuleId": capsule.id, "command": text}, **id}

    lines = [
        [run("echo 1 >>log"), 5, run("echo 2 >>log; sleep 0.1", id="a")],
        [run("echo 3 >>log")],
        run("cat log", id="b"),
    ]
    with daemon.raw() as raw:
        raw.socket.sendall("\r\n\r\n".join(map(json.dumps, lines)).encode())
        raw.socket.shutdown(socket.SHUT_WR)
        batch, last = map(json.loads, raw.lines)
    assert [answer["id"] for answer in batch] == [None, "a"]
    assert last["result"]["stdout"] == "1\n2\n3\n"


def test_many_requests_in_flight_keep_their_order(daemon, capsule):
    with daemon.raw() as raw:
        for n in range(300):
            raw.send(
                "commands.run",
                n,
                capsuleId=capsule.id,
                command="echo $N >>log; exit $((N % 256))",
                variables={"N": str(n)},
            )
        answers = [raw.receive() for _ in range(300)]
    assert all(answer["result"]["exit_code"] == answer["id"] % 256 for answer in answers)
    assert out(capsule, "cat log").split() == [str(n) for n in range(300)]


def test_a_command_outlives_its_connection_which_is_let_go(daemon, capsule):
    out(capsule, "mkfifo go")
    before = daemon.descriptors()
    for _ in range(20):
        with daemon.raw() as raw:
            raw.ask("daemon.info")
            raw.send("commands.run", capsuleId=capsule.id, command="test -e done || read <go; echo >>done")
    eventually(lambda: len(capsule.history()) == 21 and daemon.descriptors() <= before + 4)
    out(capsule, "echo >go", schedule="immediate")
    assert out(capsule, "wc -l <done") == "20\n"


def test_the_published_schemas_are_current():
    assert {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()} == schemas.documents()


def test_answers_match_the_published_schemas(daemon, capsule):
    def validate(name, document):
        jsonschema.validate(document, json.loads((ROOT / "schemas" / name).read_text()))

    with daemon.raw() as raw:
        for params in ({"waitMs": 0}, {"deadlineMs": 50, "policyContext": {"a": 1}}, {"user": "absent"}):
            request = {"capsuleId": capsule.id, "command": "sleep 99 & wait", **params}
            result = raw.ask("commands.run", **request)["result"]
            validate("run_command.request.json", request)
            validate("run_command.response.json", result)
            validate(
                "capsule_process_command.json",
                raw.ask("commands.describe", commandId=result["command_id"])["result"]["command"],
            )
        for fault in ({"extra": 1}, {"command": None}, {"process_cleanup": None}, {"duration_ms": -1}):
            with pytest.raises(jsonschema.ValidationError):
                validate("run_command.response.json", result | fault)
        assert [method["name"] for method in raw.ask("rpc.discover")["result"]["methods"]] == sorted(METHODS)


def test_a_repeat_may_wait_differently_but_a_write_may_not_differ(daemon, capsule):
    id, write = str(uuid.uuid4()), str(uuid.uuid4())
    with daemon.raw() as raw:
        for wait in (0, 1):
            answer = raw.ask("commands.run", capsuleId=capsule.id, id=id, command="cat", input=True, waitMs=wait)
            assert answer["result"]["status"] == "running"
        answers = [raw.ask("commands.write", commandId=id, id=write, data=data) for data in ("YQ==", "YQ==", "Yg==")]
    assert ["result" in answer for answer in answers] == [True, True, False]
    assert answers[2]["error"]["data"]["kind"] == "conflict"
    capsule.command(id).write(close=True)
    assert capsule.command(id).wait().stdout == "a"


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"name": "no spaces"}, "name"),
        ({"limits": {"memoryBytes": "much"}}, "limits.memoryBytes"),
        ({"network": {"mode": "none", "allow": ["localhost"]}}, "network.allow"),
        ({"virtualFileSystemMounts": [{"mountName": "m", "hostPath": "relative"}]}, "hostPath"),
        ({"defaultUser": "root", "policy": {"allowElevated": False}}, "defaultUser"),
    ],
)
def test_an_error_names_the_parameter_at_fault(daemon, params, field):
    with daemon.raw() as raw:
        assert raw.ask("capsuleRuns.start", **params)["error"]["data"]["field"] == field
