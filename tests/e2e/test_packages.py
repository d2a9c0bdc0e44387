import pytest

from capsule_client import InvalidParams, OperationFailed, Policy, Unsupported
from servers import publish, serving
from support import Daemon, eventually, need, needs_root, out, scratch_folder

pytestmark = needs_root


@pytest.fixture(scope="module")
def repository():
    need("apt-get", "dpkg-scanpackages", "curl")
    with scratch_folder() as folder, serving(folder) as port, serving(folder) as other:
        publish(folder, "test-base")
        publish(folder, "test-tool", depends="test-base")
        publish(folder, "test-broken", "echo it cannot work >&2; exit 1")
        publish(folder, "test-slow", "[ -e /var/tmp/begun ] || { touch /var/tmp/begun; sleep 999; }")
        probe = "curl -so /dev/null -w '%%{http_code} ' http://127.0.0.1:%d/Packages >>/var/tmp/reach"
        publish(folder, "test-curious", f"{probe % port}; {probe % other} || :")
        yield folder, port


@pytest.fixture(scope="module")
def client(repository):
    """Of a daemon that sees the test's repository as the host's only source."""
    with scratch_folder() as folder:
        (folder / "apt").mkdir()
        (folder / "apt/sources.list").write_text(f"deb [trusted=yes] http://name:word@127.0.0.1:{repository[1]}/ ./\n")
        daemon = Daemon(folder)
        daemon.prefix = ["unshare", "--mount", "sh", "-c", f'mount --bind {folder}/apt /etc/apt && exec "$@"', "sh"]
        daemon.start()
        try:
            with daemon.client(4400) as client:
                yield client
        finally:
            daemon.stop()


def test_packages_install_in_a_capsule_with_no_network(client, repository):
    capsule = client.start(packages=["test-tool"])
    assert out(capsule, "test-tool; test-base; grep -c word /etc/apt/sources.list || :") == "test-tool\ntest-base\n0\n"
    capsule.install_package("test-curious")
    assert out(capsule, "cat /var/tmp/reach") == "200 000 "
    assert capsule.run(f"curl http://127.0.0.1:{repository[1]}/").exit_code == 7
    publish(repository[0], "test-newer")
    capsule.install_package("test-newer")
    capsule.remove_package("test-tool")
    assert capsule.run("test-tool").exit_code == 127
    assert capsule.get().installed_packages == ["test-curious", "test-newer"]


def test_failures_name_the_package_and_leave_nothing_half_done(client):
    capsule = client.start()
    with pytest.raises(OperationFailed, match=r"(?s)test-broken.*cannot work"):
        capsule.install_package("test-broken")
    assert capsule.run("dpkg --audit | grep test-; test -e /usr/bin/test-broken", elevated=True).exit_code == 1
    with pytest.raises(OperationFailed, match=r"test-t\.ol"):
        capsule.install_package("test-t.ol")
    slow = capsule.install_package("test-slow", wait=False)
    eventually(lambda: capsule.run("test -e /var/tmp/begun", schedule="immediate").exit_code == 0)
    client.command(slow.id).cancel()
    capsule.install_package("test-base")
    assert out(capsule, "dpkg --audit | grep test-; test-base", elevated=True) == "test-base\n"


@pytest.mark.parametrize("name", ["-y", "--reinstall", "bash-", "./a.deb", "a b", "a;b", "?installed", ""])
def test_a_name_is_never_an_option_or_a_pattern(client, name):
    with pytest.raises(InvalidParams, match="packageName"):
        client.start().install_package(name)


def test_the_package_network_can_be_taken_away(client):
    ended = client.start(packages=["test-base"], policy=Policy(allow_package_network=False)).wait()
    assert ended.status == "Error" and "test-base" in ended.failure_details


def test_without_root_the_host_image_takes_no_packages(range_daemon):
    with range_daemon.client() as client, pytest.raises(Unsupported, match="imported image"):
        client.start(packages=["anything"])
