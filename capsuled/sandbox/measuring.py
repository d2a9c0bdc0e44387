"""Measuring folders through a helper."""

from typing import NamedTuple

from ..link.helper_messages import MEASURE, Disks, Group, Measure, Unit
from .launcher import Helper, Launcher

STEP_SECONDS = 0.01


class Size(NamedTuple):
    group: int
    total: int
    # In the files that have changed since the moment that was asked about.
    recent: int


class Survey:
    """Measures several groups side by side, so that the small ones are known first."""

    def __init__(self, helper: Helper, groups: list[Group], unit: Unit, since: int = 0, disks: Disks = ()) -> None:
        self._helper = helper
        self._fields: Measure = {
            "groups": groups,
            "unit": unit,
            "since": since,
            "disks": disks,
            "seconds": STEP_SECONDS,
        }
        self.unfinished = set(range(len(groups)))

    async def step(self) -> list[Size]:
        """Work for a moment, and return the groups that this finished."""
        sizes = [Size(*each) for each in (await self._helper.call(MEASURE, self._fields)).value]
        self._fields["groups"] = []
        self.unfinished -= {size.group for size in sizes}
        return sizes


async def measure(launcher: Launcher, group: Group, unit: Unit, disks: Disks = ()) -> int:
    """Return what one group takes on disk."""
    async with launcher.helper() as helper:
        survey = Survey(helper, [group], unit, disks=disks)
        while not (sizes := await survey.step()):
            pass
    return sizes[0].total
