import asyncio
import subprocess
import sys

import anyio
import pytest

from capsule_client import AbortSignal, AsyncClient
from support import marker, processes


@pytest.fixture(params=["trio", "asyncio"])
def run(request, daemon):
    def run(body):
        async def main():
            async with AsyncClient(daemon.socket) as client, await client.start() as capsule:
                await body(capsule)
            assert (await capsule.get()).status == "Finished"
            client.close()

        anyio.run(main, backend=request.param)

    return run


def test_commands_run_side_by_side_with_async_streams(run):
    async def body(capsule):
        seen = []

        async def source():
            yield "through the fifo"

        async def observe(_channel, text):
            seen.append(text)

        await capsule.run("mkfifo f")
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: capsule.run("cat f", observe=observe, schedule="async"))
            group.start_soon(lambda: capsule.run("cat >f", input=source(), schedule="async"))
        assert "".join(seen) == "through the fifo"
        command = await capsule.spawn("echo a; echo b >&2")
        assert sorted([piece async for piece in command]) == [("stderr", "b\n"), ("stdout", "a\n")]

    run(body)


def test_task_cancellation_cancels_the_command(run):
    async def body(capsule):
        name = marker()
        with anyio.CancelScope() as scope:
            await capsule.run(f"sleep {name} & echo up; wait", input=["x"], observe=lambda *_: scope.cancel())
        assert scope.cancelled_caught and not processes("sleep", name)
        assert (await capsule.history())[0].failure_details == "it was cancelled"

    run(body)


def test_an_abort_raises_its_own_reason_not_a_group(run):
    async def body(capsule):
        abort = AbortSignal()
        with pytest.raises(KeyError):
            await capsule.run(
                "echo up; sleep 99", input=["x"], signal=abort, observe=lambda *_: abort.abort(KeyError())
            )

    run(body)


def test_asyncios_own_cancellation(daemon):
    async def main():
        async with AsyncClient(daemon.socket) as client, await client.start() as capsule:
            task = asyncio.create_task(capsule.run("echo up; sleep 99", observe=lambda *_: task.cancel()))
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await capsule.history())[0].status == "Error"

    asyncio.run(main())


def test_the_client_imports_nothing_of_the_daemons():
    code = "import sys; from capsule_client import *; Client('x'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"trio", "structlog", "psutil", "capsuled", "anyio", "rich"} & set(loaded)
