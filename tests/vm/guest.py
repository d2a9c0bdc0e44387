"""Runs as root in the guest that `run` boots. The checks build on each other, in order."""

import http.client
import json
import os
import socket
import subprocess
import time
import traceback
from pathlib import Path

from capsule_client import Client, Limits, Mount

SOCKET = "/run/capsuled/capsuled.sock"
MIB = 2**20
CHECKS = []
check = CHECKS.append


def sh(command, user=None, status=0):
    if user:
        uid = sh(f"id -u {user}")
        command = f"runuser -u {user} -- env XDG_RUNTIME_DIR=/run/user/{uid} {command}"
    done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == status, f"{command}: {done.returncode} {done.stderr}"
    return done.stdout.strip() or done.stderr.strip()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@check
def the_socket_starts_the_service():
    assert os.uname().release.startswith("6.1.") and Path("/sys/fs/cgroup/cgroup.controllers").exists()
    sh("/srv/systemd/install --units-only")
    assert sh("systemd-analyze verify capsuled.service capsuled.socket capsuled-capsules.service") == ""
    assert sh(f"stat -c '%a %G' {SOCKET}") == "660 capsuled"
    assert sh("systemctl is-active capsuled", status=3) == "inactive"
    assert sh("capsule run -- python3 -c 'print(6 * 7)'") == "42"
    assert sh("systemctl is-active capsuled") == "active"


@check
def only_the_group_may_use_it():
    sh("usermod -aG capsuled member")
    assert sh("capsule run id -un", "member") == "capsule"
    assert sh(f"capsule -H {SOCKET} ls", "stranger", status=125).endswith("join the group capsuled")


@check
def limits_hold_on_cgroup_v2():
    with Client(SOCKET) as client, client.start(limits=Limits(64 * MIB, 1.5, 10, 16 * MIB)) as capsule:
        hog = capsule.run(["python3", "-c", "b = b'x' * 200_000_000"])
        assert client.command(hog.command_id).describe().end_reason == "outOfMemory"
        assert (
            "Cannot fork"
            in capsule.run(["sh", "-c", "for i in $(seq 20); do sleep 99 & done"], kill_leftovers=True).stderr
        )
        assert "No space left" in capsule.run("cat /dev/zero >f").stderr
        assert "150000 100000" in sh("cat /sys/fs/cgroup/system.slice/capsuled-capsules.service/*/0/*/cpu.max")
        assert capsule.run("cd /sys/fs/cgroup; cat memory.max cpu.max").stdout == f"{64 * MIB}\n150000 100000\n"
        assert "Read-only" in capsule.run("echo max >/sys/fs/cgroup/memory.max", elevated=True).stderr
        assert capsule.stats().cpu_ms > 0


@check
def mounts_files_and_snapshots_work_on_this_kernel():
    sh("sh -c 'mkdir -p ~/project/a && echo old >~/project/a/f'", "member")
    mount = Mount("m", host_path="/home/member/project", mode="overlay")
    with Client(SOCKET) as client, client.start(mounts=[mount]) as capsule:
        capsule.run("cd /mnt/m; mv a b; echo new >>b/f", check=True)
        capsule.run("rm /usr/bin/tac", elevated=True, check=True)
        capsule.write_file("note", "kept")
        capsule.snapshot("saved")
        capsule.apply_changes("m")
        with client.start(image="saved") as copy:
            assert copy.run("cat note; test ! -e /usr/bin/tac", check=True).stdout == "kept"
    assert sh("cat /home/member/project/b/f") == "old\nnew"


@check
def a_command_runs_across_a_restart():
    with Client(SOCKET) as client, client.start() as capsule:
        command, before = capsule.spawn("echo before; cat; exit 7", input=True), client.info().pid
        command.expect("before")
        sh("systemctl restart capsuled")
        command.write("restarted\n")
        os.kill(restarted := client.info().pid, 9)
        command.write("killed\n", close=True)
        assert (command.wait().stdout, command.wait().exit_code) == ("before\nrestarted\nkilled\n", 7)
        assert len({before, restarted, client.info().pid}) == 3


@check
def the_journal_reads_well_and_the_watchdog_is_fed():
    eventually(lambda: "capsule started capsule=" in sh("journalctl -u capsuled -p info..info -o cat"))
    assert "traceback" not in sh("journalctl -u capsuled -o cat").lower()
    assert sh("systemctl show -P WatchdogUSec capsuled") == "1min"
    assert int(sh("systemctl show -P WatchdogTimestampMonotonic capsuled")) > 0


@check
def a_rootless_daemon_runs_under_the_user_manager():
    sh("loginctl enable-linger stranger")
    eventually(Path(f"/run/user/{sh('id -u stranger')}/bus").exists)
    sh("sh -c 'mkdir -p ~/.local/share && ln -s /opt/capsuled ~/.local/share/'", "stranger")
    sh("/srv/systemd/install --units-only", "stranger")
    info = json.loads(sh("capsule doctor --json", "stranger"))["daemon"]
    assert info["rootless"] and all(info["features"][name] for name in ("users", "memoryLimit", "processLimit"))
    sh("capsule start --name box -m 64M -c 'echo kept >f'", "stranger")
    waiting = sh("capsule exec -d box -c 'until [ -e go ]; do sleep 0.2; done; cat f'", "stranger")
    sh("systemctl --user restart capsuled", "stranger")
    sh("capsule exec -u root box touch go", "stranger")
    assert sh(f"capsule logs -f {waiting}", "stranger") == "kept"
    assert "memory" in sh("""capsule exec box python3 -c 'b = b"x" * 200_000_000'""", "stranger", status=137)


def docker(method, path, body=None):
    connection = http.client.HTTPConnection("docker")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(f"/run/user/{sh('id -u stranger')}/capsuled/docker.sock")
        connection.request(method, path, body and json.dumps(body))
        answer = connection.getresponse()
        text = answer.read()
    assert answer.status < 300, text
    return json.loads(text or "null")


@check
def a_socket_starts_dockers_api_and_its_restart_loses_no_container():
    assert sh("systemd-analyze --user verify capsuled-docker.service capsuled-docker.socket", "stranger") == ""
    sh("systemctl --user enable --now capsuled-docker.socket", "stranger")
    assert sh("systemctl --user is-active capsuled-docker", "stranger", status=3) == "inactive"
    docker("POST", "/containers/create?name=kept", {"Image": "host", "Cmd": ["sleep", "600"]})
    docker("POST", "/containers/kept/start")
    sh("systemctl --user stop capsuled-docker", "stranger")
    assert sh("systemctl --user show -P Result capsuled-docker", "stranger") == "success"
    assert docker("GET", "/containers/kept/json")["State"]["Running"]


@check
def stopping_the_second_unit_ends_the_capsules():
    with Client(SOCKET) as client:
        capsule = client.start()
        sh("systemctl stop capsuled-capsules")
        assert capsule.wait().status == "Error"


failed = 0
for function in CHECKS:
    try:
        function()
        print("ok  ", function.__name__)
    except Exception:
        failed += 1
        print("FAIL", function.__name__, traceback.format_exc(), sh("journalctl -t capsuled -n 15 -o cat"), sep="\n")
print(f"vm: {len(CHECKS) - failed} passed, {failed} failed")
