"""What a live capsule sees after the host has changed `/usr`. A private mount gives the daemon a part of our making."""

import concurrent.futures
import shutil

import pytest

from capsule_client import Mount
from support import daemon_after, eventually, make_tree, needs_root, out

pytestmark = needs_root


@pytest.fixture
def shown(scratch):
    return make_tree(scratch / "shown", {"lib/version": "1\n", "place/.keep": ""})


@pytest.fixture
def upgraded(scratch, shown):
    with daemon_after(f"mount --bind {shown} /usr/local/src", scratch) as daemon:
        yield daemon


def replace(path, text):
    path.with_name("new").write_text(text)
    path.with_name("new").rename(path)


def test_each_command_sees_the_new_files_and_keeps_its_own(upgraded, shown, scratch):
    folder = make_tree(scratch / "folder", {"f": "mounted\n"})
    with upgraded.client() as client:
        capsule = client.start(mounts=[Mount("m", host_path=folder, target="/usr/local/src/place")])
        capsule.run("echo own >/usr/own; echo own >/usr/local/src/own", elevated=True, check=True)
        holder = capsule.spawn("exec 3</usr/local/src/lib/version; echo up; read; cat <&3", input=True)
        holder.expect("up")
        look = "cd /usr/local/src; cat lib/version */*/added place/f own /usr/own; stat -c %U own lib; true"
        tables = set()
        for number in range(2, 7):
            replace(shown / "lib/version", f"{number}\n")
            shutil.rmtree(shown / "more", ignore_errors=True)
            make_tree(shown, {"more/deep/added": "first\n"})
            for added in ("first", "second"):
                replace(shown / "more/deep/added", f"{added}\n")
                assert out(capsule, look).split() == [str(number), added, "mounted", "own", "own", "root", "root"]
            tables.add(out(capsule, "wc -l </proc/self/mountinfo"))
            if number == 4:
                upgraded.restart()
        assert len(tables) == 1
        holder.write("\n")
        assert holder.wait().stdout == "up\n1\n"
        capsule.run("touch /usr/bin/env /usr/later", elevated=True, check=True)
        assert "/usr/later" in [each.path for each in capsule.diff()]
        capsule.unmount("m")
        assert out(capsule, "ls /usr/local/src/place") == ""


def test_a_quiet_host_costs_no_remount_and_a_change_is_noticed(upgraded, shown):
    with upgraded.client() as client:
        capsule = client.start()
        look = "stat -c %d /usr/local/src; cat /usr/local/src/lib/version"
        eventually(lambda: out(capsule, look) == out(capsule, look))
        replace(shown / "lib/version", "2\n")
        assert out(capsule, look).split()[1] == "2"


def test_private_files_stay_out_of_reach_through_old_and_new_overlays(upgraded, shown):
    with upgraded.client() as client:
        capsule = client.start(default_user="root")
        holder = capsule.spawn("exec 3</usr/local/src; echo up; read; cat /dev/fd/3/lib/shut 2>&1", input=True)
        holder.expect("up")
        make_tree(shown, {"lib/shut": "not-for-capsules\n"})
        (shown / "lib/shut").chmod(0o600)
        assert "Permission denied" in capsule.run("cat /usr/local/src/lib/shut", schedule="immediate").stderr
        holder.write("\n")
        assert "not-for-capsules" not in holder.wait().stdout


@pytest.mark.parametrize("place", ["/usr/local/src", "/usr/local/src/new"])
def test_a_process_that_works_in_usr_is_not_parted_from_later_commands(upgraded, shown, place):
    with upgraded.client() as client:
        capsule = client.start(default_user="root", directory=place)
        writer = capsule.spawn("echo up; read; echo late >made", input=True)
        writer.expect("up")
        assert out(capsule, "cat /usr/local/src/lib/version") == "1\n"
        replace(shown / "lib/version", "2\n")
        assert capsule.run("cat made").exit_code == 1
        assert "keeps its old view" in upgraded.log.read_text()
        writer.write("\n")
        writer.wait()
        assert out(capsule, "cat made /usr/local/src/lib/version") == "late\n2\n"


def test_a_later_snapshot_follows_the_host_in_what_a_restore_has_brought_back(upgraded, shown):
    with upgraded.client() as client:
        capsule = client.start(default_user="root")
        capsule.checkpoint("clean")
        for number, path in enumerate(["lib", "lib/version"]):
            capsule.run(f"rm -r /usr/local/src/{path}", check=True)
            capsule.snapshot(f"without-{number}")
            capsule.restore("clean")
            capsule.snapshot(name := f"with-{number}")
            replace(shown / "lib/version", name)
            assert out(client.start(image=name), "cat /usr/local/src/lib/version") == name


def test_no_mount_is_lost_to_a_remount_beside_it(upgraded, shown, scratch):
    folder = make_tree(scratch / "folder", {"f": "mounted\n"})
    with upgraded.client() as client, concurrent.futures.ThreadPoolExecutor() as pool:
        capsule = client.start()

        def mount_often():
            for _ in range(20):
                capsule.mount(Mount("m", host_path=folder, target="/usr/local/src/place"))
                assert out(capsule, "cat /usr/local/src/place/f") == "mounted\n"
                capsule.unmount("m")

        mounting = pool.submit(mount_often)
        while not mounting.done():
            replace(shown / "lib/version", "2\n")
            capsule.run(["true"], schedule="immediate")
        mounting.result()
