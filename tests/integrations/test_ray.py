import os
import select
import sys

import pytest
import ray
from ray import cloudpickle, cluster_utils

from archives import base_image
from capsule_client import CapsuleError, Limits
from capsule_client.integrations.ray import Cluster, NodeLost
from capsule_client.wire.descriptors import closing
from capsuled.linux.descriptors import pidfd_open
from support import make_tree, needs_root, own_network, running_daemon

pytestmark = needs_root
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def daemons():
    """By the id of each one's node."""
    with own_network(), running_daemon() as one, running_daemon() as other, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        nodes, found = cluster_utils.Cluster(), {}
        try:
            for daemon in (one, other):
                patch.setenv("CAPSULED_SOCKET", str(daemon.socket))
                patch.setenv("XDG_CACHE_HOME", str(daemon.folder))
                settings = {"include_dashboard": False, "object_store_memory": 10**8}
                found[nodes.add_node(num_cpus=1, memory=2**30, **settings).node_id] = daemon
            ray.init(address=nodes.address, log_to_driver=False)
            yield found
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_capsules_are_placed_by_what_they_ask_for_and_work_as_ever(daemons, scratch):
    cluster = Cluster()
    with cluster.start() as one, cluster.start(limits=Limits(memory_bytes=2**29)) as other:
        assert {one.node, other.node} == set(daemons)
        (scratch / "f").write_bytes(bytes(3_000_000))
        one.upload(scratch / "f")
        assert one.run("wc -c <f; cat", input=["in"]).stdout == "3000000\nin"
        assert other.spawn("sleep 99").cancel().status == "killed"
        with daemons[one.node].client() as client:
            assert [capsule.id for capsule in client.capsules()] == [one.id]
    with pytest.raises(CapsuleError, match="no live node"):
        cluster.start(limits=Limits(memory_bytes=2**31))


def ask_the_server(stack, item):
    stack.service("db").write_file("/tmp/index.html", str(item))
    return stack.service("app").run("cat /built; wget -qO- db", check=True).stdout.split()


def test_each_stack_stays_on_a_node_which_builds_once(daemons, scratch):
    (scratch / "base.tar").write_bytes(base_image())
    for daemon in daemons.values():
        with daemon.client() as client:
            client.import_image("base", scratch / "base.tar")
    check = "{test: netstat -tln | grep 80, interval: 20ms, retries: 1000}"
    files = {
        "compose.yaml": "services:\n  app: {build: ., command: sleep 600}\n"
        f"  db: {{image: base, command: httpd -f -h /tmp, healthcheck: {check}}}",
        "Dockerfile": "FROM base\nRUN cat /proc/sys/kernel/random/uuid >/built",
    }
    make_tree(scratch / "task", files)
    builds, answers = zip(*Cluster().map_stacks(ask_the_server, range(6), scratch / "task"), strict=True)
    assert answers == tuple("012345")
    assert len(set(builds)) <= len(daemons)
    for daemon in daemons.values():
        with daemon.client() as client:
            assert client.capsules() == []


def square(capsule, item):
    number, crash = item
    if crash and crash[0] == ray.get_runtime_context().get_node_id():
        os.kill(crash[1], 9)
    elif crash:
        # Or this node might do all of the work.
        with closing(pidfd_open(crash[1])) as victim:
            select.select([victim], [], [], 60)
    return int(capsule.run(f"sleep 0.1; echo $(({number} * {number} / ({number} != 3)))", check=True).stdout)


@pytest.mark.parametrize("retries", [0, 3])
def test_a_daemon_that_stops_midway_fails_its_tasks_or_has_them_retried(daemons, retries):
    node, victim = next(iter(daemons.items()))
    items = [(number, (node, victim.process.pid) if number >= 4 else None) for number in range(10)]
    results = Cluster(reconnect_seconds=0.2).map(square, items, retries=retries)
    assert victim.process.wait(10) == -9
    victim.start()
    lost = [result for result in results if isinstance(result, NodeLost)]
    assert {error.node for error in lost} == (set() if retries else {node})
    assert results[3].result.exit_code == 1
    assert all(result == n * n for n, result in enumerate(results) if n != 3 and result not in lost)
