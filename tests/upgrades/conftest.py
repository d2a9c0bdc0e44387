import subprocess

import pytest

from support import ID_MODES, ROOT, running_daemon, scratch_folder

# Each release that a user may still have a state folder from.
RELEASES = {"0.1.0": "290c517"}


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    """The arguments that make Python run a released daemon."""
    commit = RELEASES[request.param]
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "capsuled", "client"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with the commit {commit}")
    with scratch_folder() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        (folder / "client/capsule_client").rename(folder / "capsule_client")
        (folder / "__main__.py").write_text("import capsuled.__main__")
        yield [str(folder)]


@pytest.fixture(params=ID_MODES)
def daemon(request, release):
    """A released daemon, until the test calls `upgrade`."""
    with running_daemon(request.param, program=release) as daemon:
        yield daemon


@pytest.fixture
def upgrade(daemon):
    def replace():
        daemon.program = [str(ROOT / "tests/extended_daemon.py")]
        daemon.restart()

    return replace
