"""Writing a capsule's changes to the host folder. Everything is checked before anything is written."""

import contextlib
import os

from ....link.failures import Failure
from ....link.overlay_messages import Apply, ApplyReport, OnOverlay
from ...serving import Request
from .adopting import refuse_renamed
from .manifest import HOST
from .pair import Pair
from .paths import parent_of, shown
from .planning import Transfer
from .reviewing import findings, plan_apply
from .steps import Step
from .writing import StepWriter, count_kinds, recover

REMEDY = "make the two copies of each equal, then apply again"


def _refuse_conflicts(plan: Transfer) -> None:
    if paths := plan.conflicts():
        causes = {step.why for step in plan.steps if step.verdict == "conflict" and step.why}
        causes = causes.union(*(merge.causes for merge in plan.merges))
        message = f"nothing was written, since the host has changed these too: {shown(paths)}"
        if not causes and any("refs/heads/" in path for path in paths):
            causes = {"where both sides have committed, skip the conflicts and `git merge` the branch that is named"}
        raise Failure("; ".join([message, *causes, REMEDY]), "conflict", field="skipConflicts")


def _require_right_to_write(pair: Pair, steps: list[Step]) -> None:
    new = {step.path for step in steps if step.makes_folder}
    for folder, step in {parent_of(step.path): step for step in steps}.items():
        if folder not in new and not pair.host.allows(folder, os.W_OK):
            raise Failure(f"no right to write {shown([step.path])} on the host", "denied")


def _report_overtaken(writer: StepWriter) -> Failure:
    message = f"the host changed these during the apply, or has them open for writing: {shown(writer.overtaken)}"
    message += f". All else was written; {REMEDY}"
    if writer.kept:
        message += f". Copies of the host's that had to make way are kept as {shown(writer.kept)}"
    return Failure(message, "conflict")


def recover_apply(request: Request[OnOverlay, None], prefix: str) -> None:
    """Finish or undo the step at which an apply was cut short, and note what it had written."""
    with contextlib.ExitStack() as stack:
        pair = Pair(request.fields["overlay"], prefix, stack)
        recover(pair.target(HOST))
        plan_apply(pair, None, skip_ignored=False)[0].finish()
    request.reply()


def apply(request: Request[Apply, ApplyReport], prefix: str) -> None:
    """Write an overlay's changes to its host folder, and reply with what was written and what was not."""
    fields = request.fields
    with contextlib.ExitStack() as stack:
        if fields["is_direct"]:
            refuse_renamed(fields["overlay"], prefix)
        pair = Pair(fields["overlay"], prefix, stack)
        target = pair.target(HOST)
        recover(target)
        plan, steps = plan_apply(pair, fields["only"], skip_ignored=fields["skip_ignored"])
        if not fields["skip_conflicts"]:
            _refuse_conflicts(plan)
        _require_right_to_write(pair, steps)
        found = findings(pair, plan, steps)
        writer = StepWriter(pair, plan.side, target)
        plan.carry_out(writer, target, steps)
    if writer.overtaken and not (fields["skip_conflicts"] and not writer.kept):
        raise _report_overtaken(writer)
    found["conflicts"] += [shown([pair.inside(path)]) for path in writer.overtaken]
    request.reply({**count_kinds(writer.done, pair), **found})
