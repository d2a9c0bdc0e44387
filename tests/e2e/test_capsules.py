import os
import re
import uuid

import pytest

from capsule_client import CapsuleEnded, Conflict, NotFound, StartFailed
from capsule_client.wire.capsules import Get, ListCapsules, Rename
from capsule_client.wire.commands import ListCommands
from capsule_client.wire.operations import Terminate
from support import eventually, marker, out, processes


def test_the_queue_keeps_its_order_through_failures(any_capsule):
    capsule = any_capsule
    out(capsule, "mkfifo first background")
    entries = [
        capsule.exec("read <first; echo 1 >>log"),
        capsule.exec("read <background; echo 4 >>log", is_async=True),
        capsule.exec("echo 2 >>log; exit 3"),
        capsule.exec("sleep 99", maximum_duration=0.05),
        capsule.exec("echo 3 >>log; echo >background"),
    ]
    assert [entry.status for entry in entries] == ["Running"] + ["Pending"] * 4
    out(capsule, "echo >first", schedule="immediate")
    final = [capsule.get_command(entry.id) for entry in entries]
    assert [(e.status, e.exit_code, e.timed_out, bool(e.failure_details)) for e in final] == [
        ("Finished", 0, None, False),
        ("Finished", 0, None, False),
        ("Error", 3, None, True),
        ("Error", None, True, True),
        ("Finished", 0, None, False),
    ]
    assert out(capsule, "cat log") == "1\n2\n3\n4\n"
    assert (final[0].maximum_duration, final[3].maximum_duration) == ("00:05:00", "00:00:00.0500000")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{7}Z", final[0].date_started)


def test_start_commands_then_auto_terminate(any_client):
    ended = any_client.start(commands=["echo a >f; exit 1", "cat f"], auto_terminate=True).wait()
    assert ended.status == "Finished"
    assert [(entry.status, entry.output_standard) for entry in ended.commands] == [
        ("Error", ""),
        ("Finished", "a\n"),
        ("Finished", ""),
    ]


def test_leaving_the_block_stops_everything_and_aborts_the_queue(any_client):
    running, leftover = marker(), marker()
    with any_client.start() as capsule:
        out(capsule, f"setsid sleep {leftover} >/dev/null 2>&1 &")
        polite = capsule.spawn(f"trap 'echo bye; exit' TERM; sleep {running} & wait", schedule="sequential")
        capsule.exec("true")
        eventually(lambda: processes("sleep", running) and processes("sleep", leftover))
    assert not processes("sleep", running) and not processes("sleep", leftover)
    ended = capsule.get()
    assert [entry.status for entry in ended.commands[1:]] == ["AbortedOnTermination"] * 2 + ["Finished"]
    assert ended.status == "Finished" and ended.date_ended <= ended.commands[-1].date_ended
    assert (polite.wait().status, polite.wait().stdout) == ("killed", "bye\n")
    with pytest.raises(CapsuleEnded):
        capsule.exec("true")


def test_a_drain_waits_for_background_entries_too(client, capsule):
    background = capsule.spawn("read; echo done", input=True)
    draining = client.call(Terminate(capsule.id, drain=True))
    later = capsule.exec("true")
    assert capsule.wait(100).status == "Running"
    background.write("\n")
    assert capsule.get_command(draining.id).status == "Finished"
    assert (background.wait().stdout, capsule.get_command(later.id).status) == ("done\n", "AbortedOnTermination")


def test_a_kill_gives_no_grace_even_during_a_terminate(client, capsule):
    stubborn = capsule.spawn("trap '' TERM; echo ready; sleep 999", grace_ms=600_000)
    stubborn.expect("ready")
    client.call(Terminate(capsule.id))
    capsule.kill()
    assert (capsule.get().status, stubborn.wait().signal, stubborn.wait().stdout) == ("Killed", "SIGKILL", "ready\n")


def test_a_name_is_unique_among_live_capsules(client):
    first = client.start(name="box")
    with pytest.raises(Conflict, match="box"):
        client.start(name="box")
    first.terminate()
    assert client.capsule("box").get().id == first.id
    second = client.start(name="box")
    assert client.capsule("box").get().id == client.capsule(second.id[:8]).get().id == second.id


def test_a_repeated_start_makes_one_capsule(client):
    id = str(uuid.uuid4())
    assert client.start(id=id, name="once").id == client.start(id=id, name="once").id == id
    with pytest.raises(Conflict):
        client.start(id=id, name="twice")
    assert len(client.capsules()) == 1


def test_requests_may_follow_a_start_at_once(daemon):
    with daemon.raw() as raw:
        raw.send("capsuleRuns.start", 0, name="early")
        raw.send("commands.run", 1, capsuleId="early", command="echo $A; cat", variables={"A": "1"}, stdin="2")
        answers = {answer["id"]: answer["result"] for answer in (raw.receive(), raw.receive())}
    assert answers[1]["stdout"] == "1\n2"


def test_lists_filter_and_page(client):
    made = [client.start(labels={"n": str(n % 2)}) for n in range(5)]
    made[0].terminate()
    assert [found.id for found in client.capsules("Running", {"n": "0"})] == [made[2].id, made[4].id]
    first = client.call(ListCapsules(limit=3))
    rest = client.call(ListCapsules(limit=2, after=first.next))
    assert [item.id for item in first.items + rest.items] == [capsule.id for capsule in made]
    assert rest.next is None


def test_a_capsule_shows_its_newest_hundred_entries(client, capsule):
    ids = [capsule.run(["true"]).command_id for _ in range(103)]
    assert [entry.id for entry in capsule.get().commands] == ids[3:]
    assert [entry.id for entry in capsule.history()] == ids
    assert len(client.call(ListCommands(capsule.id)).items) == 100


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"default_user": "absent-user"}, StartFailed, "absent-user"),
        ({"directory": "/etc/hosts/below"}, StartFailed, "/etc/hosts"),
        ({"image": "absent-image"}, NotFound, "absent-image"),
    ],
)
def test_a_failed_start_names_its_cause_and_leaves_nothing(client, options, error, named):
    with pytest.raises(error, match=named):
        client.start(name="box", commands=["true"], **options)
    assert client.capsules() == []
    client.start(name="box")


def test_an_ephemeral_capsule_keeps_its_results_but_not_its_files(daemon, client):
    with client.start(ephemeral=True) as capsule:
        result = capsule.run("echo $((6000 + 7))-in-a-file >f; echo result")
        assert daemon.files_with("6007-in-a-file")
    eventually(lambda: not daemon.files_with("6007-in-a-file"))
    assert os.path.getsize(result.stdout_path) == 7


def test_a_tree_of_any_depth_and_mode_is_deleted(any_daemon, any_capsule):
    deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\nos.mkdir('shut'); os.chmod('.', 0)"
    out(any_capsule, ["python3", "-c", deep])
    any_capsule.delete()
    eventually(lambda: not os.listdir(any_daemon.state / "trash"))


def test_a_new_name_replaces_the_old_and_outlasts_a_restart(own_daemon):
    with own_daemon.client() as client:
        live, ended = client.start(name="a"), client.start(name="b")
        ended.kill()
        with pytest.raises(Conflict):
            client.call(Rename(ended.id, "a"))
        client.call(Rename(live.id, "c"))
        client.call(Rename(ended.id, "a"))
        for step in (client.info, own_daemon.restart):
            step()
            assert [client.capsule(name).get().id for name in "ca"] == [live.id, ended.id]
            with pytest.raises(NotFound):
                client.capsule("b").get()


def test_a_capsule_can_be_described_without_its_queue(client, capsule):
    capsule.run("true")
    assert [len(client.call(Get(capsule.id, wanted)).commands) for wanted in (True, False)] == [1, 0]
