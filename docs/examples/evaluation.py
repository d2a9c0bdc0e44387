"""Set a task up once, then run 32 attempts from that state, in parallel.

Usage: python evaluation.py SOURCE, such as docker://busybox or a tar of a root.
"""

import asyncio
import sys

from capsule_client import AsyncClient


async def attempt(client: AsyncClient, guess: int) -> bool:
    async with await client.start(image="task", ephemeral=True) as capsule:
        await capsule.write_file("answer", f"{guess}\n")
        return (await capsule.run("sh check", deadline_ms=10_000)).exit_code == 0


async def main() -> None:
    async with AsyncClient() as client:
        await client.import_image("base", sys.argv[1])
        async with await client.start(image="base", ephemeral=True) as setup:
            await setup.write_file("check", "[ $(($(cat answer) % 8)) = 0 ]")
            await setup.snapshot("task")
        results = await asyncio.gather(*(attempt(client, guess) for guess in range(32)))
        print(f"{sum(results)} of {len(results)} passed")
        for name in ("task", "base"):
            await client.delete_image(name)


asyncio.run(main())
