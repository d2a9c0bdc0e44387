"""The exceptions that the client itself raises. The protocol's errors are in `wire.errors`."""

from .wire.errors import CapsuleError
from .wire.results import CapsuleProcessCommand, RunResult


class ConnectionFailed(CapsuleError, ConnectionError):
    """The daemon could not be reached, or went away and did not come back."""


class Aborted(CapsuleError):
    """An `AbortSignal` was fired with text, rather than an exception, as its reason."""


class OutputEnded(CapsuleError, EOFError):
    """A command ended before it wrote what was expected."""


class OutputOverdue(CapsuleError, TimeoutError):
    """A command did not write what was expected in time."""


class OperationFailed(CapsuleError):
    """An operation, such as installing a package, did not succeed. `entry` is its entry in the queue."""

    def __init__(self, entry: CapsuleProcessCommand) -> None:
        super().__init__(entry)
        self.entry = entry

    def __str__(self) -> str:
        return self.entry.failure_details or self.entry.status


class CommandFailed(CapsuleError):
    """A command that was run with `check=True` did not exit with 0. `result` is its result."""

    def __init__(self, result: RunResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        how = f"exited with code {result.exit_code}" if result.exit_code else f"ended as {result.status}"
        by = f" ({result.signal})" if result.signal else ""
        return f"{(result.command or '')[:200]!r} {how}{by}\n{result.stderr[-2000:]}".rstrip()


class DeadlineExceeded(CommandFailed, TimeoutError):
    """A command was stopped for its deadline. `result` has what it wrote until then."""


class CodeDeadlineExceeded(DeadlineExceeded):
    """Python code was interrupted for its deadline. `result` is what `run_code` would have returned."""

    def __str__(self) -> str:
        return "the code was interrupted for its deadline"


def checked(result: RunResult, check: bool) -> RunResult:
    """Return a result, or raise if the command passed its deadline or, with `check`, failed."""
    if result.timed_out:
        raise DeadlineExceeded(result)
    if check and result.status != "running" and result.exit_code != 0:
        raise CommandFailed(result)
    return result
