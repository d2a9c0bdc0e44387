"""The daemon's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..capsules.registry import Registry


class _Figures(Collector):
    def __init__(self, registry: Registry) -> None:
        self._services = registry.services

    def collect(self) -> Iterator[Metric]:
        quotas = self._services.quotas
        counts = self._services.counts
        yield GaugeMetricFamily("capsuled_capsules", "Live capsules.", quotas.total("capsules"))
        yield GaugeMetricFamily("capsuled_unfinished_commands", "Pending and running.", quotas.total("queued_commands"))
        yield GaugeMetricFamily("capsuled_connections", "Open connections.", quotas.total("connections"))
        for space in self._services.disk.spaces:
            yield GaugeMetricFamily(f"capsuled_disk_free_{space.unit}", "Free for the state folder.", space.free())
        if (memory := self._services.cgroups.top.memory_bytes()) is not None:
            yield GaugeMetricFamily("capsuled_capsule_memory_bytes", "Memory of all capsules.", memory)
        yield CounterMetricFamily("capsuled_output_bytes", "Output of ended commands.", counts.output_bytes)
        for name, label, counter in (("commands", "reason", counts.commands), ("capsules", "status", counts.capsules)):
            family = CounterMetricFamily(f"capsuled_ended_{name}", f"Ended {name}, since the start.", labels=[label])
            for value, count in sorted(counter.items()):
                family.add_metric([value], count)
            yield family


def render(registry: Registry) -> str:
    collectors = CollectorRegistry()
    collectors.register(_Figures(registry))
    ProcessCollector(registry=collectors)
    return generate_latest(collectors).decode()
