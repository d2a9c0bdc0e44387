"""The names that `from capsule_client import ...` gives. `__init__.py` imports this file on first use."""

from .abort import AbortSignal
from .blocking import Capsule, Client, Command
from .capsule import AsyncCapsule
from .client import AsyncClient
from .command import AsyncCommand
from .exceptions import (
    Aborted,
    CommandFailed,
    ConnectionFailed,
    DeadlineExceeded,
    OperationFailed,
    OutputEnded,
    OutputOverdue,
)
from .terminal import Terminal
from .wire.capsules import CapsuleProcess, CapsuleSummary
from .wire.errors import (
    BuildFailed,
    CapsuleEnded,
    CapsuleError,
    Conflict,
    Denied,
    FileError,
    InvalidParams,
    LimitExceeded,
    NotFound,
    RpcError,
    StartFailed,
    Unsupported,
)
from .wire.results import AuditEntry, CapsuleProcessCommand, Description, RunResult
from .wire.services import Healthcheck, Service, Tmpfs, Ulimit
from .wire.settings import Limits, Membership, Mount, Network, Policy, SecretMount, User

__all__ = [
    "AbortSignal", "Aborted", "AsyncCapsule", "AsyncClient", "AsyncCommand", "AuditEntry", "BuildFailed", "Capsule",
    "CapsuleEnded", "CapsuleError", "CapsuleProcess", "CapsuleProcessCommand", "CapsuleSummary", "Client", "Command",
    "CommandFailed", "Conflict", "ConnectionFailed", "DeadlineExceeded", "Denied", "Description", "FileError",
    "Healthcheck", "InvalidParams", "LimitExceeded", "Limits", "Membership", "Mount", "Network", "NotFound",
    "OperationFailed", "OutputEnded", "OutputOverdue", "Policy", "RpcError", "RunResult", "SecretMount", "Service",
    "StartFailed", "Terminal", "Tmpfs", "Ulimit", "Unsupported", "User",
]  # fmt: skip
