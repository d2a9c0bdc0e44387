import subprocess
import sys

import pytest
from inspect_ai.tool import ToolError
from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from capsule_client.integrations.inspect_ai import CapsuleConfig, CapsuleSandbox
from support import ROOT

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def sandbox_env(daemon):
    environments = await CapsuleSandbox.sample_init("check", CapsuleConfig(address=str(daemon.socket)), {})
    yield environments["default"]
    await CapsuleSandbox.sample_cleanup("check", None, environments, interrupted=False)


def test_an_evaluation_finds_the_sandbox_by_its_name(daemon, client, scratch, monkeypatch):
    monkeypatch.setenv("CAPSULED_SOCKET", str(daemon.socket))
    done = subprocess.run(
        [sys.executable, ROOT / "docs/examples/inspect_task.py"], cwd=scratch, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1:] == ["accuracy 1.0"], done.stderr
    assert client.capsules() == []


async def test_a_command_that_cannot_be_sent_is_the_models_error(sandbox_env):
    with pytest.raises(ToolError, match="NUL"):
        await sandbox_env.exec(["echo", "a\0b"])


async def test_an_unknown_user_is_told_apart_from_a_lost_sandbox(sandbox_env):
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox_env.read_file("f", user="absent")
    lost = CapsuleSandbox(sandbox_env.client, sandbox_env.client.capsule("absent"))
    with pytest.raises(SandboxUnavailableError):
        await lost.read_file("f", user="absent")
