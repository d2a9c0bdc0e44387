import json
import re
import signal
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from support import BIN, USER_ID, eventually, make_tree

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_session(daemon, client, capsule, scratch):
    folder = make_tree(scratch / "project", {"old": "é" * 100}, USER_ID)
    options = ["-H", str(daemon.socket), "mcp", "-v", f"{folder}:/src:overlay", "-w", "/src", "--max-output", "101"]
    async with Client(StdioServerParameters(command=str(BIN / "capsule"), args=options)) as session:

        async def call(tool, **arguments):
            result = await session.call_tool(tool, arguments)
            return "error: " * result.is_error + result.content[0].text

        tools = (await session.list_tools()).tools
        assert {tool.name for tool in tools} == set(
            "run run_python follow stop read_file write_file list_files diff checkpoint restore snapshot".split()
        )
        assert not {"user", "elevated", "capsule"} & {
            name for tool in tools for name in tool.input_schema["properties"]
        }
        assert await call("run", command="echo a; sleep 0.05; echo b >&2; exit 3") == "a\nb\n[exit code 3]"
        assert await call("run", command="echo; echo x") == "\nx\n[exit code 0]"
        assert await call("run", command="sleep 99", timeout_seconds=0.1) == "[timed out]"

        cut = await call("run", command="seq 1000")
        assert cut.endswith("999\n1000\n[exit code 0]") and len(cut) < 250
        assert (await call("follow", command_id=re.search(r"=(\S+)]", cut)[1], offset=2)).startswith("2\n3\n")
        assert await call("read_file", path="old") == "é" * 50 + "\n[100 more bytes: call read_file with offset=100]"
        assert await call("read_file", path="old", offset=100) == "é" * 50
        assert re.match("error: .*No such file", await call("read_file", path="absent"))

        server = re.search(r"=(\S+)]", await call("run", command="echo up; sleep 999", background=True))[1]
        assert "still running" in await call("follow", command_id=server, wait_seconds=0.1)
        assert await call("stop", command_id=server) == "[killed]"
        foreign = capsule.spawn("echo private; sleep 99")
        for tool in ("follow", "stop"):
            assert re.match("error: .*no command", await call(tool, command_id=foreign.id))

        await call("write_file", path="sub/new", content="x")
        assert (await call("list_files"), await call("diff")) == ("old 200\nsub/", "added /src/sub\nadded /src/sub/new")
        await call("checkpoint", name="good")
        code = "import os; os.remove('old')\nclass P:\n  def _repr_png_(self): return b'png'\ndisplay(P()); 6 * 7"
        text, picture = (await session.call_tool("run_python", {"code": code})).content
        assert (text.text, picture.mime_type, picture.data) == ("42", "image/png", "cG5n")
        await call("restore", name="good")
        assert await call("list_files") == "old 200\nsub/"
        assert (await call("snapshot")).endswith(f"{client.images()[0].name}]")
    (kept,) = eventually(lambda: client.capsules("Finished"))
    assert client.capsule(kept.id).apply_changes("project").added == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_server_and_its_capsule(daemon, client, number):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "run", "arguments": {"command": "sleep 999"}}},
    ]
    argv = [BIN / "capsule", "-H", daemon.socket, "mcp"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        eventually(lambda: any(client.capsule(found.id).history() for found in client.capsules()))
        server.send_signal(number)
        assert server.wait(30) == 0
    assert client.capsules() == []


async def test_a_projects_capsule_is_served_in_step_with_the_host(daemon, scratch):
    project = make_tree(scratch / "project", {"file": "old", ".env": "hunter2"})
    environment = {"HOME": str(scratch), "CAPSULED_SOCKET": str(daemon.socket), "PATH": "/usr/bin:/bin"}
    server = StdioServerParameters(
        command=str(BIN / "capsule"), args=["mcp", "--here", "-e", "A=a"], cwd=project, env=environment
    )
    async with Client(server) as session:
        await session.call_tool("write_file", {"path": "mine", "content": ""})
        (project / "file").write_text("new")
        result = await session.call_tool("run", {"command": "echo $A $PWD; cat file; echo; ls -A | xargs"})
    assert result.content[0].text == f"a {project}\nnew\nfile mine\n[exit code 0]"
    assert daemon.cli("diff", cwd=project, env=environment).stdout == "A mine\n"
