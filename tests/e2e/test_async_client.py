import asyncio
import subprocess
import sys
import threading

import anyio
import pytest

from capsule_client import AbortSignal, AsyncClient, OutputEnded
from support import eventually, marker, processes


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


async def cancel_once_sent(call, times=1):
    task = asyncio.create_task(call)
    for _ in range(times):
        await asyncio.sleep(0)
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("times", [1, 2])
def test_a_cancelled_call_leaves_nothing_that_nobody_knows_of(daemon, client, capsule, times):
    async def main():
        async with AsyncClient(daemon.socket) as other:
            handle = other.capsule(capsule.id)
            await other.info()
            for call in (handle.spawn("sleep 99"), handle.exec("sleep 99"), handle.fork(2), other.start()):
                await cancel_once_sent(call, times)

    asyncio.run(main())
    eventually(lambda: not any(thread.name.endswith("(_clean_up_patiently)") for thread in threading.enumerate()))
    assert [entry.failure_details for entry in capsule.history()] == ["it was cancelled"] * 2
    assert [found.id for found in client.capsules()] == [capsule.id]


def test_a_cancellation_does_not_wait_for_a_daemon_that_is_away(own_daemon):
    name = marker()

    async def main():
        async with AsyncClient(own_daemon.socket, reconnect_seconds=999) as client:
            capsule = await client.start()
            with anyio.CancelScope() as scope:
                await capsule.run(
                    f"sleep {name} & echo up; wait", observe=lambda *_: (own_daemon.crash(), scope.cancel())
                )

    anyio.run(main)
    eventually(lambda: processes("sleep", name))
    own_daemon.start()
    eventually(lambda: not processes("sleep", name))


def test_two_tasks_expect_from_one_stream(run):
    async def never(command, wanted):
        with pytest.raises(OutputEnded, match=r"ends with 'A\\n'"):
            await command.expect(wanted)

    async def body(capsule):
        command = await capsule.spawn("read; echo A", input=True)
        async with anyio.create_task_group() as group:
            group.start_soon(never, command, "A\nA")
            group.start_soon(never, command, "Z")
            await anyio.wait_all_tasks_blocked()
            await command.write("\n")

    run(body)


def test_a_cancelled_fork_does_not_wait_for_the_parents_packages(daemon, client, capsule, feature):
    feature("writableHostImage")
    capsule.write_file("/usr/bin/apt-get", "#!/bin/sh\nexec sleep 999\n", mode=0o755, user="root")
    capsule.snapshot("slow")
    parent = client.start(image="slow", packages=["any"])

    async def main():
        async with AsyncClient(daemon.socket) as other:
            await other.info()
            await cancel_once_sent(other.capsule(parent.id).fork())

    asyncio.run(main())
    assert parent.history()[0].status == "Running"
