import pytest

from capsule_client import Denied, InvalidParams, OperationFailed, Policy, SecretMount, User
from support import eventually, marker, need, out, processes


@pytest.fixture(autouse=True)
def _needs_ids(feature):
    feature("users")


def test_a_user_comes_and_goes(capsule):
    entry = capsule.add_user(
        "builder", ["nobody", "daemon"] if capsule.run("test -O /usr", elevated=True).exit_code == 0 else []
    )
    assert (entry.operation_type, entry.command) == ("AddUser", "builder")
    assert out(capsule, "touch ~/f; echo $HOME $(id -u) $(id -gn)", user="builder") == "/home/builder 1001 builder\n"
    assert capsule.get().created_users == ["builder"]
    with pytest.raises(OperationFailed, match="already exists"):
        capsule.add_user("builder")
    name = marker()
    running = capsule.spawn(["sleep", name], user="builder")
    eventually(lambda: processes("sleep", name))
    capsule.remove_user("builder")
    assert (running.wait().signal, capsule.get().created_users) == ("SIGKILL", [])
    assert (
        capsule.run("grep -r builder /etc/passwd /etc/group /etc/shadow /etc/sudoers.d", elevated=True).exit_code == 1
    )
    capsule.add_user("next")
    capsule.add_user("builder")
    assert out(capsule, "id -u next; id -u builder") == "1002\n1001\n"


@pytest.mark.parametrize(
    ("name", "why"), [("root", "cannot be removed"), ("capsule", "cannot be removed"), ("absent", "absent")]
)
def test_some_users_cannot_be_removed(capsule, name, why):
    with pytest.raises(OperationFailed, match=why):
        capsule.remove_user(name)


def test_sudo_reaches_the_named_users_and_no_other(client, feature):
    feature("writableHostImage")
    need("sudo")
    capsule = client.start(users=[User("a.b", ["other"]), User("other"), User("capsule", ["root"])])
    assert capsule.history()[0].arguments == ["sudoAsUsers=other"]
    assert out(capsule, "sudo -nu other id -un", user="a.b") == "other\n"
    assert [capsule.run("sudo -n true", user=user).exit_code for user in ("a.b", "other", "capsule")] == [1, 1, 0]


def test_the_default_user_may_be_one_that_the_start_adds(client):
    client.set_secret("for-dev", "value")
    capsule = client.start(users=[User("dev")], default_user="dev", secret_mounts=[SecretMount("s", "for-dev")])
    client.delete_secret("for-dev")
    assert out(capsule, "id -un; stat -c %U . /mnt/secrets/s") == "dev\n" * 3
    assert capsule.get().created_users == ["dev"]


def test_a_failed_user_ends_a_starting_capsule(client):
    ended = client.start(users=[User("root")], commands=["true"]).wait()
    assert ended.status == "Error" and "root already exists" in ended.failure_details
    assert ended.commands[1].status == "AbortedOnTermination"


def test_no_user_gains_root_against_the_policy(client):
    capsule = client.start(policy=Policy(allow_elevated=False))
    with pytest.raises(Denied):
        capsule.add_user("a", ["root"])
    with pytest.raises(InvalidParams, match="ALL"):
        capsule.add_user("a", ["ALL"])
    with pytest.raises(Denied):
        capsule.write_file("/etc/passwd", "", user="root")
    capsule.add_user("a")


def test_a_group_that_was_there_before_its_namesake_stays(capsule):
    out(capsule, "echo crew:x:77: >>/etc/group", elevated=True)
    capsule.add_user("crew")
    capsule.remove_user("crew")
    assert out(capsule, "grep crew /etc/group") == "crew:x:77:\n"


def test_removing_a_user_stops_what_it_started_through_sudo(client, feature):
    feature("writableHostImage")
    need("sudo")
    capsule, name, spared = client.start(users=[User("bob", ["root"])]), marker(), marker()
    capsule.run(f"sudo -nb sleep {name} >/dev/null 2>&1", user="bob", check=True)
    running = capsule.spawn(f"sudo -n sleep {name}", user="bob")
    capsule.spawn(["sleep", spared], elevated=True)
    eventually(lambda: len(processes("sleep", name)) == 2 and processes("sleep", spared))
    capsule.add_user("bob", ["bob"])
    assert capsule.run("sudo -n true", user="bob").exit_code == 1
    capsule.remove_user("bob")
    assert not processes("sleep", name) and processes("sleep", spared) and running.wait().signal == "SIGKILL"


def test_copies_wait_for_the_users_of_the_start(client):
    users = [User(f"u{number}") for number in range(10)]
    client.start(users=users).snapshot("with-users")
    for copy in (client.start(image="with-users"), *client.start(users=users).fork()):
        assert out(copy, "id -un u9") == "u9\n"
