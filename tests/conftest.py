import compileall
import itertools

import hypothesis
import pytest

from support import IS_ROOT, ROOT, need, running_daemon, scratch_folder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")
FOR_BOTH = ("test_cli", "test_here")
# The daemons under test write no bytecode, and would each compile everything again.
for package in ("capsuled", "client"):
    compileall.compile_dir(ROOT / package, quiet=1)


def pytest_addoption(parser):
    parser.addoption("--beside", choices=["root", "user"], help="leave out what a run as that one covers")


def pytest_collection_modifyitems(config, items):
    def is_left_to_user(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("any_daemon") == "range" and not item.get_closest_marker("skipif")

    def is_left_to_root(item):
        return (
            item.path.parent.name == "e2e" and item.path.stem not in FOR_BOTH and "any_daemon" not in item.fixturenames
        )

    if beside := config.getoption("--beside"):
        items[:] = itertools.filterfalse(is_left_to_user if beside == "user" else is_left_to_root, items)


@pytest.fixture(scope="session")
def shared_daemon():
    with running_daemon() as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    shared_daemon.reset()


@pytest.fixture
def own_daemon():
    """One that the test may kill."""
    with running_daemon() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def range_daemon():
    need("newuidmap")
    with running_daemon("range") as daemon:
        yield daemon


@pytest.fixture(scope="session")
def single_daemon():
    with running_daemon("single") as daemon:
        yield daemon


@pytest.fixture(params=["shared", "range", "single"] if IS_ROOT else ["shared"])
def any_daemon(request):
    """As root, each of the three ways in which a daemon can have ids."""
    daemon = request.getfixturevalue(f"{request.param}_daemon")
    yield daemon
    daemon.reset()


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client


@pytest.fixture
def capsule(client):
    return client.start()


@pytest.fixture
def any_client(any_daemon):
    with any_daemon.client() as client:
        yield client


@pytest.fixture
def any_capsule(any_client):
    return any_client.start()


@pytest.fixture
def feature(daemon):
    def require(*names):
        for name in names:
            if not daemon.info.features[name]:
                pytest.skip(f"this host gives the daemon no {name}")

    return require


@pytest.fixture
def scratch():
    with scratch_folder() as folder:
        yield folder
