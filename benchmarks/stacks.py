"""Compose files and Inspect's samples, beside docker-compose on podman's service."""

import json
import os
import subprocess
import sys

from capsule_client.compose import Stack, load_project

from .builds import base_root
from .harness import Row, benchmark, call, medians
from .peers import podman_service, program

SAMPLES = 32
COMPOSE = """
x-common: &common {image: base, x-local: true, stop_grace_period: 0s}
services:
  default: {<<: *common, command: sleep 600, depends_on: [web, db]}
  web: {<<: *common, command: httpd -f -h /}
  db: {<<: *common, command: httpd -f -h /}
"""
TASK = """
import json, sys, time
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox.docker import docker

async def accept():
    "Podman reports its own version, which Inspect would take for an old Docker's."
docker.validate_prereqs = accept

@solver
def ask():
    async def solve(state, generate):
        await sandbox("db").write_file("/row", state.target.text)
        state.output.completion = (await sandbox().exec(["wget", "-qO-", "db/row"])).stdout
        return state
    return solve

def run(count):
    samples = [Sample("ask", target=f"row {number}") for number in range(count)]
    task = Task(dataset=samples, solver=ask(), scorer=match("exact"), sandbox=(sys.argv[1], "compose.yaml"))
    start = time.perf_counter()
    (log,) = eval(task, model="mockllm/model", display="none", max_sandboxes=4)
    assert log.results and log.results.scores[0].metrics["accuracy"].value == 1, log.error
    return time.perf_counter() - start

run(1)
print(json.dumps(run(int(sys.argv[2]))))
"""


@benchmark
def stacks(bench):
    archive, folder = base_root(bench), bench.scratch()
    bench.client.import_image("base", archive)
    (folder / "compose.yaml").write_text(COMPOSE)
    with podman_service(bench, archive) as variables:
        variables["CAPSULED_SOCKET"] = os.fspath(bench.socket)

        def cycle(*argv):
            for words in (["up", "-d"], ["down"]):
                call(*argv, "-p", "stack", *words, cwd=folder, env=variables)

        def evaluate(provider):
            argv = [sys.executable, "-c", TASK, provider, str(SAMPLES)]
            return json.loads(subprocess.check_output(argv, cwd=folder, env=variables).splitlines()[-1])

        works = {"ours": lambda: cycle(program("capsule"), "compose"), "peer": lambda: cycle(program("docker-compose"))}
        stack = Stack(bench.client, load_project(folder=folder))
        times = medians(works | {"python": lambda: (stack.up(), stack.down())}, 7)
        for name, how in (("ours", "`capsule compose`"), ("python", "Python")):
            work = f"`up` and `down` of three services, from {how}"
            yield Row(work, times[name], "docker-compose", times["peer"], most=0.2)
        work = f"{SAMPLES} samples with three services through Inspect, four at a time"
        yield Row(work, evaluate("capsule"), "its Docker provider", evaluate("docker"), most=0.2)
