"""What each adapter adds to the client's own round trip. They need the extra `test-integrations`."""

import contextlib
import importlib.util
import os
import statistics
import sys
import time
from pathlib import Path

import anyio

from capsule_client import AsyncClient, Client

from .harness import BIN, Row, benchmark, medians
from .peers import TRUE

sys.path.append(str(Path(__file__).parent.parent / "tests"))


def _has(module):
    if not (found := importlib.util.find_spec(module)):
        print(f"| {module} | missing: it is not installed | | | |")
    return found


async def _medians(works):
    samples = {name: [] for name in works}
    for _ in range(20):
        for name, work in works.items():
            for _ in range(20):
                start = time.perf_counter()
                await work()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


async def _async_adapters(bench):
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(bench.socket))
        capsule = await client.start()
        twin = bench.client.capsule(capsule.id)

        async def blocking():
            twin.run([TRUE])

        works = {"program": lambda: capsule.run([TRUE]), "text": lambda: capsule.run(TRUE), "blocking": blocking}
        if _has("inspect_ai"):
            from capsule_client.integrations.inspect_ai import CapsuleSandbox

            sandbox = CapsuleSandbox(client, capsule)
            works["Inspect AI"] = lambda: sandbox.exec([TRUE])
        if _has("pydantic_ai"):
            from capsule_client.integrations.pydantic_ai import CapsuleBackend

            backend = stack.enter_context(contextlib.closing(CapsuleBackend(address=bench.socket)))
            works["Pydantic AI"] = lambda: backend.run([TRUE])
        if _has("mcp"):
            import mcp

            server = mcp.StdioServerParameters(command=str(BIN / "capsule"), args=["-H", str(bench.socket), "mcp"])
            session = await stack.enter_async_context(mcp.Client(server))
            works["MCP"] = lambda: session.call_tool("run", {"command": TRUE})
        return await _medians(works)


@benchmark
def adapters(bench):
    found, capsule = anyio.run(_async_adapters, bench), bench.client.start()
    program, text = found.pop("program"), found.pop("text")
    yield Row("Round trip through `AsyncClient`", program, "`Client`", found.pop("blocking"))
    for name, took in found.items():
        own, most = (text, None) if name == "MCP" else (program, 1.5)
        yield Row(f"Round trip through {name}", took, "`AsyncClient`", own, most=most)
    if _has("deepagents"):
        from capsule_client.integrations.deepagents import CapsuleSandbox

        sandbox = CapsuleSandbox(capsule)
        found = medians({"adapter": lambda: sandbox.execute(TRUE), "own": lambda: capsule.run(TRUE)}, 20, each=20)
        yield Row("Round trip through Deep Agents", found["adapter"], "`Client`", found["own"], most=1.5)


def _beside_local(bench, name, remote):
    local = bench.client.start()
    found = medians({"remote": lambda: remote.run([TRUE]), "local": lambda: local.run([TRUE])}, 20, each=20)
    return Row(f"Round trip through {name}, on loopback", found["remote"], "`Client`", found["local"])


@benchmark
def transports(bench):
    if os.geteuid() != 0 or not os.path.exists("/usr/sbin/sshd") or not _has("pytest"):
        print("| ssh and Ray | missing: they need root, sshd and the tests' packages | | | |")
        return
    from servers import serving_ssh
    from support import own_network

    with (
        serving_ssh(bench.scratch()) as (port, os.environ["CAPSULE_SSH"]),
        Client(f"ssh://127.0.0.1:{port}{bench.socket}") as client,
    ):
        yield _beside_local(bench, "ssh", client.start())
    if _has("ray"):
        import ray

        from capsule_client.integrations.ray import Cluster

        os.environ.update(CAPSULED_SOCKET=str(bench.socket), RAY_USAGE_STATS_ENABLED="0")
        quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
        with own_network(), ray.init(num_cpus=1, object_store_memory=10**8, **quiet), Cluster().start() as capsule:
            yield _beside_local(bench, "Ray", capsule)
