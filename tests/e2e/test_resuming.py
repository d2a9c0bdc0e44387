"""Starting a capsule that has ended again."""

import pytest

from capsule_client import CapsuleEnded, Conflict, Limits, Mount, Policy, SecretMount, StartFailed
from support import USER_ID, make_tree, out


def test_a_resumed_capsule_has_its_files_name_history_mounts_and_secrets(any_client, scratch):
    folder = make_tree(scratch / "folder", {"f": "old\n"}, USER_ID)
    any_client.set_secret("resumed", "hunter2-hunter2")
    secret, mount = SecretMount("s", "resumed", variable="S"), Mount("m", host_path=folder, mode="overlay")
    capsule = any_client.start(name="box", mounts=[mount], secret_mounts=[secret], variables={"OLD": "1"}, home="/root")
    out(capsule, "echo mine | tee ~/f /mnt/m/f")
    capsule.kill()
    assert capsule.read_file("/root/f") == b"mine\n"
    for _ in range(2):
        capsule.resume(variables={"NEW": "2"})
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
