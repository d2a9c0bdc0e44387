"""Starting a capsule that has ended again."""

import pytest

from capsule_client import (
    CapsuleEnded,
    Conflict,
    DeadlineExceeded,
    InvalidParams,
    Limits,
    Mount,
    Policy,
    SecretMount,
    StartFailed,
)
from support import USER_ID, eventually, make_tree, marker, out, processes


def test_a_resumed_capsule_has_its_files_name_history_mounts_and_secrets(any_client, scratch):
    folder = make_tree(scratch / "folder", {"f": "old\n"}, USER_ID)
    any_client.set_secret("resumed", "hunter2-hunter2")
    secret, mount = SecretMount("s", "resumed", variable="S"), Mount("m", host_path=folder, mode="overlay")
    capsule = any_client.start(name="box", mounts=[mount], secret_mounts=[secret], variables={"OLD": "1"}, home="/root")
    out(capsule, "echo mine | tee ~/f /mnt/m/f")
    capsule.kill()
    assert capsule.read_file("/root/f") == b"mine\n"
    with pytest.raises(InvalidParams, match="variables OLD were not stored"):
        capsule.resume(variables={"NEW": "2"})
    for _ in range(2):
        capsule.resume(variables={"NEW": "2"}, forget_variables=True)
    assert out(any_client.capsule("box"), "cat ~/f /mnt/m/f; echo $OLD $NEW $S") == "mine\nmine\n2 ***\n"
    assert (len(capsule.history()), capsule.get().status, capsule.get().date_ended) == (2, "Running", None)
    any_client.delete_secret("resumed")


def test_it_takes_new_settings_and_lasts_through_a_restart(own_daemon):
    with own_daemon.client() as client:
        capsule = client.start(policy=Policy(["true"]))
        capsule.terminate()
        own_daemon.restart()
        capsule.resume(policy=Policy(["false"]), limits=Limits())
        own_daemon.restart()
        assert [capsule.run([name]).status for name in ("true", "false")] == ["completed", "blocked"]


def test_one_that_cannot_resume_says_why_and_keeps_its_files(client, scratch):
    (folder := scratch / "folder").mkdir()
    capsule = client.start(name="box", mounts=[Mount("m", host_path=folder)])
    out(capsule, "echo kept >f")
    capsule.terminate()
    other = client.start(name="box", ephemeral=True)
    with pytest.raises(Conflict, match="already named"):
        capsule.resume()
    other.terminate()
    with pytest.raises(CapsuleEnded, match="were removed"):
        other.resume()
    folder.rmdir()
    with pytest.raises(StartFailed, match="No such file"):
        capsule.resume()
    capsule.resume(keep_mounts=[])
    assert out(capsule, "cat f") == "kept\n"


def test_variables_are_stored_only_if_that_is_asked_for(own_daemon):
    with own_daemon.client() as client:
        plain = client.start(variables={"V": "never-stored"})
        stored = client.start(variables={"V": "kept"}, store_variables=True)
        plain.checkpoint("one")
        for capsule in (plain, stored):
            capsule.kill()
        own_daemon.restart()
        stored.resume()
        assert out(stored, "echo $V") == "kept\n"
        with pytest.raises(InvalidParams, match="variables V were not stored"):
            plain.restore("one")
        assert own_daemon.files_with("never-stored") == []


def test_a_pause_holds_all_still_across_a_restart_but_not_files_or_a_cancel(any_daemon, any_client):
    capsule, mark = any_client.start(), marker()
    looping = capsule.spawn("echo up; while :; do echo x >>count; done")
    sleeping = capsule.spawn(f"echo up; exec sleep {mark}", grace_ms=0)
    for command in (looping, sleeping):
        command.expect("up")
    capsule.run("until [ -e count ]; do :; done")
    capsule.pause()
    size, waiting = capsule.stat("count").size, capsule.spawn("echo later")
    any_daemon.restart()
    assert (sleeping.cancel().status, processes("sleep", mark)) == ("killed", [])
    assert (capsule.get().paused, capsule.stat("count").size, waiting.read()) == (True, size, b"")
    capsule.resume()
    assert (waiting.wait().stdout, capsule.get().paused) == ("later\n", False)
    eventually(lambda: capsule.stat("count").size > size)
    capsule.pause()
    capsule.terminate()
    assert (looping.wait().signal, capsule.get().paused) == ("SIGTERM", False)


def test_time_spent_paused_does_not_count_and_the_rest_does(client, capsule):
    held = capsule.spawn("echo up; sleep 600", deadline_ms=1000)
    held.expect("up")
    capsule.pause()
    with pytest.raises(DeadlineExceeded):
        client.start().run("sleep 600", deadline_ms=1100)
    assert held.wait(0).status == "running"
    capsule.resume()
    with pytest.raises(DeadlineExceeded):
        held.wait()


def test_a_command_that_waits_in_a_pause_keeps_its_variables_and_input_across_a_restart(own_daemon):
    with own_daemon.client() as client:
        capsule = client.start()
        capsule.pause()
        waiting = capsule.spawn("echo $V $(cat)", variables={"V": "kept"}, stdin="too")
        own_daemon.restart()
        capsule.resume()
        assert waiting.wait().stdout == "kept too\n"
