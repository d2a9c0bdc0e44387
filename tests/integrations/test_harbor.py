"""Harbor's own command line, on tasks that were written for Docker."""

import json
import os
import subprocess

import pytest

from archives import base_image
from support import BIN, make_tree, needs_root

ENVIRONMENT = "capsule_client.integrations.harbor:CapsuleEnvironment"
# Harbor runs its commands with bash, and busybox's shell does as well.
DOCKERFILE = """FROM base
RUN printf '#!/bin/sh\\nexec sh "$@"\\n' >/bin/bash && chmod +x /bin/bash && echo built >/f
WORKDIR /app
"""
COMPOSE = """
services:
  main:
    depends_on:
      db: {condition: service_healthy}
  db:
    image: base
    command: sh -c 'echo row >/tmp/index.html; exec httpd -f -p 80 -h /tmp'
    healthcheck: {test: wget -qO- 127.0.0.1, interval: 20ms, retries: 1000}
"""

pytestmark = needs_root


def task(solution, expected, settings="", **environment):
    check = f'if [ "$(cat /app/answer)" = "{expected}" ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt'
    return {
        "instruction.md": "Write the answer to /app/answer.\n",
        "task.toml": f"[environment]\n{settings}\n",
        "solution/solve.sh": f"#!/bin/sh\n{solution} >/app/answer\n",
        "tests/test.sh": f"#!/bin/sh\n{check}\n",
    } | {f"environment/{name}": text for name, text in environment.items()}


TASKS = {
    "built": task("echo $(cat /f) $PWD", "built /app", "memory_mb = 256", Dockerfile=DOCKERFILE),
    "prebuilt": task("echo $(cat /f)", "built", 'docker_image = "ready"\nnetwork_mode = "no-network"', keep=""),
    "several": task("wget -qO- db", "row", **{"Dockerfile": DOCKERFILE, "docker-compose.yaml": COMPOSE}),
}


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_scores(daemon, client, scratch, agent, reward):
    (scratch / "base.tar").write_bytes(base_image())
    client.import_image("base", scratch / "base.tar")
    client.build(scratch, "ready", text=DOCKERFILE)
    for name, files in TASKS.items():
        make_tree(scratch / "tasks" / name, files)
    variables = {"CAPSULED_SOCKET": str(daemon.socket), "HOME": str(scratch), "PATH": os.environ["PATH"]}
    variables |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    # Harbor gets no network, so that it can ask nobody for news.
    argv = ["unshare", "--net", BIN / "harbor", "run", "--path", "tasks", "--agent", agent, "--env", ENVIRONMENT]
    done = subprocess.run(argv, cwd=scratch, env=variables, capture_output=True, text=True)
    results = [json.loads(path.read_text()) for path in scratch.glob("jobs/*/*/result.json")]
    found = {each["task_name"]: each["exception_info"] or each["verifier_result"]["rewards"] for each in results}
    assert found == {name: {"reward": reward} for name in TASKS}, done.stderr
    assert client.capsules() == []
