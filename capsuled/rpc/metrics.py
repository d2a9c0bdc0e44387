"""The daemon's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .context import Parts


class _Figures(Collector):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def collect(self) -> Iterator[Metric]:
        quotas = self._parts.quotas
        totals = self._parts.totals
        yield GaugeMetricFamily("capsuled_capsules", "Live capsules.", quotas.total("capsules"))
        yield GaugeMetricFamily("capsuled_unfinished_commands", "Pending and running.", quotas.total("queued_commands"))
        yield GaugeMetricFamily("capsuled_connections", "Open connections.", quotas.total("connections"))
        for space in self._parts.disk.spaces:
            yield GaugeMetricFamily(f"capsuled_disk_free_{space.unit}", "Free for the state folder.", space.free())
        if (memory := self._parts.factory.cgroups.top.memory_bytes()) is not None:
            yield GaugeMetricFamily("capsuled_capsule_memory_bytes", "Memory of all capsules.", memory)
        yield CounterMetricFamily("capsuled_output_bytes", "Output of ended commands.", totals.output_bytes)
        for name, label, counter in (("commands", "reason", totals.commands), ("capsules", "status", totals.capsules)):
            family = CounterMetricFamily(f"capsuled_ended_{name}", f"Ended {name}, since the start.", labels=[label])
            for value, count in sorted(counter.items()):
                family.add_metric([value], count)
            yield family


def render(parts: Parts) -> str:
    collectors = CollectorRegistry()
    collectors.register(_Figures(parts))
    ProcessCollector(registry=collectors)
    return generate_latest(collectors).decode()
