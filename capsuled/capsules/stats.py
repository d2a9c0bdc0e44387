"""What a capsule is using."""

import contextlib
from pathlib import Path

import psutil
import trio

from capsule_client.wire.capsules import ProcessStats, Stats

from ..link.failures import printable
from ..link.state_paths import mount_folder, upper_folder
from ..sandbox.launcher import Launcher
from ..sandbox.measuring import measure
from ..sandbox.sandbox import Sandbox
from .capsule import Capsule

LONGEST_COMMAND = 1000


def host_pids(sandbox: Sandbox | None) -> list[int]:
    """List the host's pids of a sandbox's commands, and perhaps of our helpers. With no cgroup this is slow."""
    if sandbox is None or sandbox.channel.closed:
        return []
    with contextlib.suppress(OSError, psutil.Error):
        pids = sandbox.cgroup.pids()
        if pids is None:
            return [child.pid for child in psutil.Process(sandbox.pid).children(recursive=True)]
        return [pid for pid in pids if pid != sandbox.pid]
    return []


def _inner_pids(pid: int) -> list[bytes]:
    """List a process's pid in each namespace that it is in, outermost first."""
    return Path(f"/proc/{pid}/status").read_bytes().rpartition(b"\nNSpid:")[2].partition(b"\n")[0].split()


def _processes(sandbox: Sandbox) -> list[ProcessStats]:
    found = []
    for pid in host_pids(sandbox):
        with contextlib.suppress(OSError, psutil.Error), (process := psutil.Process(pid)).oneshot():
            if len(pids := _inner_pids(pid)) == len(_inner_pids(sandbox.pid)):
                command = printable(" ".join(process.cmdline()) or process.name())[:LONGEST_COMMAND]
                found.append(ProcessStats(int(pids[-1]), command, _cpu_ms(process), process.memory_info().rss))
    return sorted(found, key=lambda process: process.pid)


def _cpu_ms(process: psutil.Process) -> int:
    """Return a process's CPU time, with that of the children that it has reaped."""
    return round(1000 * sum(process.cpu_times()[:4]))


def _live(sandbox: Sandbox) -> Stats:
    processes = _processes(sandbox)
    cpu = sandbox.cgroup.cpu_ms()
    memory = sandbox.cgroup.memory_bytes()
    if cpu is None:
        with contextlib.suppress(psutil.Error):
            cpu = _cpu_ms(psutil.Process(sandbox.pid)) + sum(process.cpu_ms for process in processes)
    memory = sum(process.memory_bytes for process in processes) if memory is None else memory
    return Stats(cpu, memory, len(processes), 0, processes)


async def stats(capsule: Capsule, launcher: Launcher) -> Stats:
    await capsule.ready()
    record = capsule.record
    sandbox = capsule.sandbox
    found = Stats(record.cpu_ms, 0, 0, 0, [])
    if sandbox and not sandbox.channel.closed:
        found = await trio.to_thread.run_sync(_live, sandbox)
    if record.has_files:
        folders = [upper_folder(record.key), mount_folder(record.key)]
        found.disk_bytes = await measure(launcher, (folders, []), "bytes", record.disks)
    return found
