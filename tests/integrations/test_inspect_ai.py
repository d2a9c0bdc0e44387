import subprocess
import sys

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.tool import ToolError
from inspect_ai.util import SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from archives import base_image
from capsule_client.integrations.inspect_ai import CapsuleConfig, CapsuleSandbox
from support import BIN, ROOT, make_tree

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


TASKS = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, sandbox

@solver
def look():
    async def solve(state, generate):
        if state.input == "db":
            await sandbox("db").write_file("/tmp/index.html", state.target.text)
        asked = await sandbox().exec(["sh", "-c", "wget -qO- db || { ls /sys/class/net; cat /f given; } | xargs"])
        state.output.completion = asked.stdout
        return state
    return solve

@task
def written_for_docker():
    return Task(dataset=SAMPLES, solver=look(), scorer=match("exact"), sandbox=SANDBOX)
"""
COMPOSE = """
services:
  agent: {build: ., x-default: true, init: true, command: tail -f /dev/null, depends_on: [db]}
  db:
    image: base
    command: httpd -f -p 80 -h /tmp
    healthcheck: {test: netstat -tln | grep 80, interval: 20ms, retries: 1000}
"""
ALONE = '[Sample("alone", target="lo built sent", files={"given": "sent"})]'
IN_CODE = 'ComposeConfig(services={"default": {"build": ".", "command": "sleep 600", "network_mode": "none"}})'


@pytest.mark.parametrize(
    ("files", "samples", "sandbox"),
    [
        ({}, ALONE, '"docker"'),
        ({}, ALONE, f'("docker", {IN_CODE})'),
        ({"compose.yaml": COMPOSE}, '[Sample("db", target=f"row {n}") for n in range(6)]', '"docker"'),
    ],
    ids=["Dockerfile", "ComposeConfig", "compose.yaml"],
)
def test_a_task_written_for_docker_needs_one_flag(daemon, client, scratch, monkeypatch, files, samples, sandbox):
    monkeypatch.setenv("CAPSULED_SOCKET", str(daemon.socket))
    (scratch / "base.tar").write_bytes(base_image())
    client.import_image("base", scratch / "base.tar")
    task = TASKS.replace("SAMPLES", samples).replace("SANDBOX", sandbox)
    make_tree(scratch / "task", {"task.py": task, "Dockerfile": "FROM base\nRUN echo built >/f", **files})
    argv = [BIN / "inspect", "eval", "task/task.py", "--model", "mockllm/model", "--sandbox", "capsule"]
    done = subprocess.run([*argv, "--display", "none"], cwd=scratch, capture_output=True, text=True)
    (log,) = map(read_eval_log, (scratch / "logs").iterdir())
    assert log.results, (log.error, done.stderr)
    assert log.results.scores[0].metrics["accuracy"].value == 1, [each.output.completion for each in log.samples]
    assert client.capsules() == []
