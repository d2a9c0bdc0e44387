"""Following events, and the verbs that show and tidy."""

import itertools
import json
import subprocess

import pytest

from capsule_client import Healthcheck, Mount, NotFound, Service
from capsule_client.wire.events import FollowEvents
from support import BIN, USER_ID, make_tree, needs_root


def test_a_follower_misses_nothing_across_a_restart(own_daemon):
    with own_daemon.client() as client:
        following = client.events(0)
        capsule = client.start(name="box")
        assert [next(following).kind for _ in range(2)] == ["created", "started"]
        command = capsule.spawn("read line; exit 3", input=True)
        own_daemon.restart()
        command.write("\n")
        command.wait()
        capsule.checkpoint("one")
        for step in (capsule.pause, capsule.resume, lambda: capsule.restore("one"), capsule.kill, capsule.delete):
            step()
        events = list(itertools.islice(following, 7))
        assert [(each.kind, each.command_id, each.outcome, each.exit_code) for each in events] == [
            ("commandQueued", command.id, None, None),
            ("commandEnded", command.id, "exited", 3),
            *((kind, None, None, None) for kind in ("paused", "unpaused", "restored")),
            ("ended", None, "Killed", None),
            ("deleted", None, None, None),
        ]
        assert list(client.events(events[4].cursor, follow=False)) == events[5:]
        assert client.call(FollowEvents(events[0].cursor - 1, with_commands=False)).items == events[2:]
        with pytest.raises(NotFound, match="another daemon's"):
            next(client.events(10**9))


@needs_root
def test_nobody_hears_of_anothers_capsules_or_of_health_checks(daemon, client):
    check = Healthcheck(["CMD", "true"], interval_seconds=0.01)
    capsule = client.start(service=Service(["sleep", "600"], healthcheck=check))
    capsule.wait_for_service()
    kinds = [each.kind for each in client.events(0, follow=False) if each.capsule_id == capsule.id]
    assert kinds == ["created", "started", "commandQueued"]
    with daemon.client(USER_ID + 7) as other:
        assert list(other.events(0, follow=False)) == []


def test_a_queue_that_stops_at_the_first_failure(daemon, client):
    id = daemon.cli("start", "--stop-on-failure", "-c", "true", "-c", "exit 2", "-c", "touch ran").stdout.strip()
    waited = daemon.cli("wait", id)
    assert (waited.stdout, waited.returncode) == ("Error\n", 1)
    assert [each.status for each in client.capsule(id).history()] == ["Finished", "Error", "AbortedOnTermination"]


def test_an_exec_says_what_it_waits_behind(daemon, capsule):
    ahead = capsule.spawn("sleep 600", schedule="sequential")
    argv = [BIN / "capsule", "-H", daemon.socket, "exec", "-n", capsule.id, "true"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as waiting:
        said = waiting.stderr.readline()
        ahead.cancel()
    assert f"waiting behind {ahead.id[:8]} (sleep 600)" in said
    assert waiting.returncode == 0


def test_showing_and_tidying(daemon, client, scratch):
    def cli(*words):
        done = daemon.cli(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    overlay = Mount("m", host_path=make_tree(scratch / "folder", {"f": ""}, USER_ID), mode="overlay")
    live, done = client.start(labels={"run": "1"}), client.start(labels={"run": ""})
    working = client.start(mounts=[overlay])
    assert [cli("ls", "-ql", each).split() for each in ("run", "run=")] == [[live.id, done.id], [done.id]]
    live.spawn("echo up; exec sleep 600").expect("up")
    assert "sleep 600" in cli("ps")
    assert cli("port", live.id, "80").strip() == cli("port", live.id).removeprefix("80 -> ").strip()
    working.run("head -c 3000000 /dev/urandom >/mnt/m/f")
    assert json.loads(cli("df", "--json"))["capsules"] >= 3_000_000
    cli("stop", done.id, working.id)
    assert cli("prune").split() == [done.id]
    cli("rm", "-l", "run")
    assert [each.id for each in client.capsules()] == [working.id]
