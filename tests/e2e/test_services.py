"""A capsule's main process, and the start options that containers have."""

import pytest

from capsule_client import Healthcheck, InvalidParams, Limits, Service, Tmpfs, Ulimit
from support import eventually, marker, out, processes


def shell(text, **options):
    return Service(["sh", "-c", text], **options)


def log_of(client, capsule):
    return b"".join(client.command(id).read() for id in capsule.get().service.command_ids).decode()


def test_the_capsule_ends_with_its_main_process(any_client):
    mark = marker()
    capsule = any_client.start(service=shell(f"sleep {mark} & echo said; exit 3"))
    ended = capsule.wait_for_service("ended")
    assert (ended.status, ended.service.exit_status, log_of(any_client, capsule)) == ("Finished", 3, "said\n")
    assert not processes("sleep", mark)


def test_a_program_that_is_not_there_is_named_and_not_tried_again(client):
    ended = client.start(service=Service(["absent"], restart="always")).wait_for_service("started")
    assert (ended.status, ended.service.exit_status, ended.service.restarts) == ("Error", 127, 0)
    assert "absent" in ended.failure_details


def test_it_starts_again_on_the_same_files_as_often_as_is_allowed(client):
    count = "echo x >>count; wc -l <count; [ $(wc -l <count) = 3 ]"
    for most, status, said in ((None, 0, "1\n2\n3\n"), (1, 1, "1\n2\n")):
        capsule = client.start(service=shell(count, restart="onFailure", most_restarts=most))
        assert (capsule.wait_for_service("ended").service.exit_status, log_of(client, capsule)) == (status, said)


def test_a_stop_sends_the_signal_and_then_kills(client):
    text = "trap 'echo bye; exit 7' INT; trap '' TERM; touch ready; while :; do sleep 0.01; done"
    for signal, grace, status in (("SIGINT", 60, 7), ("SIGTERM", 0.05, 137)):
        capsule = client.start(service=shell(text, stop_signal=signal, restart="always"))
        capsule.run("until [ -e ready ]; do sleep 0.01; done", check=True)
        capsule.stop_service(grace)
        found = capsule.get()
        assert (found.service.exit_status, found.service.restarts) == (status, 0)
        assert found.status != "Running"


def test_health_follows_the_check_which_leaves_no_trace(daemon, client):
    check = Healthcheck(["CMD-SHELL", "cat well"], interval_seconds=0.02, retries=2)
    capsule = client.start(service=Service(["sleep", "600"], healthcheck=check))
    status = capsule.wait_for_service("healthy").service
    assert status.health == "unhealthy"
    assert "well: No such file" in status.health_output
    capsule.write_file("well", "yes")
    eventually(lambda: capsule.get().service.health == "healthy")
    capsule.stop_service(0)
    assert len(capsule.history()) == 1
    eventually(lambda: not list(daemon.state.glob("**/*.output")))


def test_a_service_is_looked_after_across_a_restart_of_the_daemon(own_daemon):
    mark = marker()
    check = Healthcheck(["CMD", "test", "-e", "well"], interval_seconds=0.02, retries=10**6)
    with own_daemon.client() as client:
        capsule = client.start(service=shell(f"echo up; exec sleep {mark}", restart="always", healthcheck=check))
        (first,) = eventually(lambda: processes("sleep", mark))
        own_daemon.restart()
        capsule.write_file("well", "")
        assert capsule.wait_for_service("healthy").service.health == "healthy"
        assert processes("sleep", mark) == [first]
        own_daemon.crash()
        first.kill()
        own_daemon.start()
        eventually(lambda: log_of(client, capsule) == "up\nup\n")
        assert capsule.get().service.restarts == 1


def test_a_resumed_service_runs_again_and_keeps_its_log(client):
    capsule = client.start(service=shell("echo x >>count; wc -l <count"))
    capsule.wait_for_service("ended")
    capsule.resume()
    capsule.wait_for_service("ended")
    assert log_of(client, capsule) == "1\n2\n"


def test_hosts_folders_in_memory_and_limits_of_each_process(any_client):
    capsule = any_client.start(
        extra_hosts={"far.test": "10.1.2.3"},
        tmpfs=[Tmpfs("/scratch", 2**20, 0o1770), Tmpfs("/open")],
        ulimits=[Ulimit("nofile", 100, 200)],
        limits=Limits(shm_bytes=2**21),
    )
    look = (
        "getent hosts far.test; stat -c %a /scratch /open; df -k --output=size /scratch /dev/shm; ulimit -n; ulimit -Hn"
    )
    assert out(capsule, look).split() == "10.1.2.3 far.test 1770 1777 1K-blocks 1024 2048 100 200".split()
    assert "No such file" in capsule.run(["/absent"]).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"service": Service(["true"], stop_signal="SIGNOPE")}, "SIGNOPE"),
        ({"service": Service(["true"], healthcheck=Healthcheck(["true"]))}, "CMD-SHELL"),
        ({"extra_hosts": {"a": "1.2.3.4 b"}}, "not an IP address"),
        ({"tmpfs": [Tmpfs("relative")]}, "absolute"),
    ],
)
def test_wrong_options_are_refused(client, options, cause):
    with pytest.raises(InvalidParams, match=cause):
        client.start(**options)
    assert client.capsules() == []
