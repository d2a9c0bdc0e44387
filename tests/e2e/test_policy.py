import os

import pytest

from capsule_client import Denied, Policy
from support import out, running_daemon


@pytest.mark.parametrize("command", [["/usr/bin/touch", "made"], "touch made", "  touch made\n"])
def test_a_denied_command_never_starts(client, command):
    capsule = client.start(policy=Policy(deny=["touch *"]))
    result = capsule.run(command)
    assert (result.status, result.pid, result.exit_code) == ("blocked", None, None) and "touch *" in result.stderr
    assert out(capsule, "ls; echo touch me") == "touch me\n"
    entry = client.command(result.command_id).audit()
    assert (entry.decision, entry.rule, entry.end_reason) == ("blocked", "touch *", "blocked")


def test_no_spelling_of_root_passes(client, feature):
    feature("users")
    capsule = client.start(policy=Policy(allow_elevated=False))
    asks = [{"elevated": True}, {"user": "root"}, {"user": 0}, {"user": "00:1000"}]
    assert {capsule.run("true", **ask).status for ask in asks} == {"blocked"}
    with pytest.raises(Denied, match="allowElevated"):
        client.start(policy=Policy(allow_elevated=False), default_user="0")


def test_the_stricter_of_config_and_request_wins():
    config = '\ufeff[policy]\r\ndeny = ["rm *"]\r\nallowElevated = false\r\n'
    with running_daemon(config=config) as daemon, daemon.client() as client:
        capsule = client.start(policy=Policy(["mv *"], allow_elevated=True), commands=["rm x"])
        assert [capsule.run("mv a b").status, capsule.run("true", elevated=True).status] == ["blocked"] * 2
        assert capsule.history()[0].failure_details.endswith("rm *")


def test_audit_entries_outlast_the_capsule_and_hold_no_values(daemon, client):
    capsule = client.start(variables={"SHARED": "value-for-the-capsule"})
    holder = capsule.spawn("sleep 99", schedule="sequential")
    waiting = capsule.spawn("true", variables={"OWN": "value-for-one"}, stdin="text-for-stdin", schedule="sequential")
    holder.cancel()
    waiting.wait()
    assert [daemon.files_with(text) for text in ("value-for-the-capsule", "value-for-one", "text-for-stdin")] == [
        []
    ] * 3
    capsule.delete()
    first, second = capsule.audit()
    assert (first.descriptor, first.end_reason, first.user) == ("sleep 99", "cancelled", "capsule")
    assert (second.variable_names, second.caller_uid, second.caller_pid) == (["OWN"], os.geteuid(), os.getpid())
