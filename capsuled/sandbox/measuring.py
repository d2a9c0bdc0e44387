"""Measuring folders through a helper."""

from collections.abc import Sequence
from typing import NamedTuple

from ..store.disk_space import Unit
from .launcher import Helper, Launcher

# Folders, and processes whose deleted files count too.
Group = tuple[list[str], list[int]]
STEP_SECONDS = 0.01


class Size(NamedTuple):
    group: int
    total: int
    # In the files that have changed since the moment that was asked about.
    recent: int


class Survey:
    """Measures several groups side by side, so that the small ones are known first."""

    def __init__(
        self, helper: Helper, groups: list[Group], unit: Unit, since: int = 0, disks: Sequence[tuple[str, int]] = ()
    ) -> None:
        self._helper = helper
        self._fields = {"groups": groups, "unit": unit, "since": since, "disks": disks, "seconds": STEP_SECONDS}
        self.unfinished = set(range(len(groups)))

    async def step(self) -> list[Size]:
        """Work for a moment, and return the groups that this finished."""
        sizes = (await self._helper.call("usage.measure", **self._fields)).decode(list[Size])  # type: ignore[arg-type]
        self._fields["groups"] = []
        self.unfinished -= {size.group for size in sizes}
        return sizes


async def measure(launcher: Launcher, group: Group, unit: Unit, disks: Sequence[tuple[str, int]] = ()) -> int:
    """Return what one group takes on disk."""
    async with launcher.helper() as helper:
        survey = Survey(helper, [group], unit, disks=disks)
        while not (sizes := await survey.step()):
            pass
    return sizes[0].total
