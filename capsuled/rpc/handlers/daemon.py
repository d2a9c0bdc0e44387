"""The `daemon.*` methods, and `rpc.discover`."""

import os
from typing import Any

from capsule_client.wire import daemon as wire

from ..context import Context
from ..features import features, version
from ..methods import method
from ..metrics import render
from ..schemas import openrpc


@method()
async def info(context: Context, call: wire.Info) -> wire.DaemonInfo:
    found = features(context.parts.factory)
    present = {name: remedy is None for name, remedy in found.items()}
    remedies = {name: remedy for name, remedy in found.items() if remedy}
    return wire.DaemonInfo(version(), os.getpid(), context.parts.factory.ids.rootless, present, remedies)


@method()
async def discover(context: Context, call: wire.Discover) -> dict[str, Any]:
    return openrpc()


@method()
async def metrics(context: Context, call: wire.Metrics) -> wire.MetricsText:
    return wire.MetricsText(render(context.parts))


@method(stops_with_caller=True)
async def disk_usage(context: Context, call: wire.GetDiskUsage) -> wire.DiskShares:
    return await context.parts.disk_usage.shares(context.caller.uid)
