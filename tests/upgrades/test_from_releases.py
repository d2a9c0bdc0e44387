"""What a released daemon stored opens under today's, and what it started keeps running."""

import contextlib
import sqlite3

import pytest

from capsule_client import Mount, Network, SecretMount, Unsupported
from capsuled.store.migrations import FORMAT
from extended_daemon import Freeze, Renew, Thaw
from servers import serving
from support import eventually, make_tree, marker, on_host, out, processes


def stored_format(daemon):
    daemon.crash()
    with contextlib.closing(sqlite3.connect(f"file:{daemon.state}/capsuled.db?mode=ro", uri=True)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def everything(client):
    capsules = [client.capsule(summary.id) for summary in client.capsules()]
    return {
        "capsules": [capsule.get() for capsule in capsules],
        "results": [client.command(entry.id).wait() for capsule in capsules for entry in capsule.history()],
        "audits": [capsule.audit() for capsule in capsules],
        "images": client.images(),
        "volumes": client.volumes(),
        "secrets": client.secrets(),
    }


def test_what_was_stored_opens_whole(daemon, client, upgrade, scratch):
    make_tree(scratch, {"file": "old"}, daemon.uid)
    client.set_secret("token", "hunter2-hunter2")
    overlay = Mount("work", host_path=str(scratch), target="/work", mode="overlay")
    ended = client.start(name="ended", labels={"é": "ü"}, mounts=[overlay, Mount("data", "data", target="/data")])
    ended.run("echo new > /work/file; echo volume > /data/file; echo root > /tmp/file; echo out; exit 3")
    ended.snapshot("saved")
    ended.terminate()
    client.start(ephemeral=True).kill()
    deleted = client.start()
    out(deleted, "echo audited")
    deleted.delete()
    out(client.start(name="live", maximum_duration=3600, idle_timeout=1800.5), "echo live")
    before, audit = everything(client), deleted.audit()

    upgrade()

    assert (everything(client), deleted.audit()) == (before, audit)
    ended.apply_changes("work")
    assert (scratch / "file").read_text() == "new\n"
    restored = client.start(
        image="saved",
        mounts=[Mount("data", "data", target="/data")],
        secret_mounts=[SecretMount("token", "token", variable="TOKEN")],
    )
    assert out(restored, "cat /tmp/file /data/file; echo ${#TOKEN}") == "root\nvolume\n15\n"
    assert stored_format(daemon) == FORMAT


def test_a_live_capsule_keeps_its_processes_queue_shells_and_secrets(client, upgrade):
    client.set_secret("token", "hunter2-hunter2")
    capsule = client.start(variables={"A": "a"}, secret_mounts=[SecretMount("token", "token", variable="TOKEN")])
    out(capsule, "cd /etc; B=b", shell="main")
    reader = capsule.spawn("echo before; read line; echo $line", input=True)
    capsule.exec("until [ -e /tmp/go ]; do sleep 0.01; done")
    queued = capsule.exec("echo queued")

    upgrade()

    reader.write("after\n")
    assert reader.wait().stdout == "before\nafter\n"
    capsule.write_file("/tmp/go", "")
    assert client.command(queued.id).wait().stdout == "queued\n"
    assert out(capsule, "echo $A $B $PWD ${#TOKEN}", shell="main") == "a b /etc 15\n"
    assert "hunter2" not in out(capsule, "echo $TOKEN")
    assert out(capsule, "cat", stdin="input") == "input"
    sleeper = capsule.spawn(["sleep", seconds := marker()])
    eventually(lambda: processes("sleep", seconds))
    assert sleeper.cancel().status == "killed"
    assert not processes("sleep", seconds)
    for call in (Freeze, Thaw):
        client.call(call(capsule.id))
    capsule.terminate()
    assert capsule.get().status == "Finished"


def test_what_an_old_init_lacks_is_refused_with_a_remedy_that_works(client, capsule, upgrade):
    out(capsule, "echo kept > /tmp/file")
    reader = capsule.spawn("cat", input=True)

    upgrade()

    with pytest.raises(Unsupported, match=r"older capsuled.*fork it"):
        client.call(Renew(capsule.id))
    reader.write("unharmed", close=True)
    assert reader.wait().stdout == "unharmed"
    (fork,) = capsule.fork()
    client.call(Renew(fork.id))
    assert out(fork, "cat /tmp/file") == "kept\n"


@pytest.mark.parametrize("is_live", [True, False])
def test_an_overlay_keeps_its_changes_and_knows_its_conflicts(daemon, client, upgrade, scratch, is_live):
    files = dict.fromkeys(["mine", "both", "theirs", "removed", "applied", "gone", "dir/f"], "old\n")
    make_tree(scratch, files, daemon.uid)
    capsule = client.start(mounts=[Mount("m", host_path=str(scratch), mode="overlay")], directory="/mnt/m")
    out(capsule, "echo once >applied; mkdir new")
    capsule.apply_changes("m")
    out(capsule, "echo mine | tee mine both removed applied new/f; rm gone")
    on_host(scratch, "echo theirs | tee both theirs added new/added dir/added; rm removed")
    if not is_live:
        capsule.terminate()

    upgrade()

    assert capsule.apply_changes("m", skip_conflicts=True).conflicts == ["/mnt/m/both", "/mnt/m/removed"]
    assert on_host(scratch, "grep -r . | sort | xargs") == (
        "added:theirs applied:mine both:theirs dir/added:theirs dir/f:old mine:mine new/added:theirs new/f:mine"
        " theirs:theirs\n"
    )
    on_host(scratch, "echo later >theirs")
    if is_live:
        with pytest.raises(Unsupported, match="fork it"):
            capsule.sync_changes()
        (capsule,) = capsule.fork()
    capsule.resume()
    capsule.sync_changes()
    assert out(capsule, "cat theirs both") == "later\nmine\n"


def test_a_live_capsule_keeps_its_allowlist_and_hears_that_the_proxy_is_gone(daemon, client, upgrade, scratch):
    (scratch / "page").write_text("hello")
    with serving(scratch) as port:
        capsule = client.start(network=Network("allowlist", [f"localhost:{port}"]))
        fetch = f"curl -sS --noproxy '' localhost:{port}/page"
        earlier = capsule.spawn(f"while read; do {fetch}; done", input=True)
        earlier.write("\n")
        earlier.expect("hello")

        for _ in range(2):
            upgrade()
            eventually(lambda: capsule.run(fetch).stdout == "hello")

        earlier.write("\n", close=True)
        assert "unset http_proxy and https_proxy" in earlier.wait().stdout
