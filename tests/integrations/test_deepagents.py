import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from capsule_client.integrations.deepagents import CapsuleSandbox


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, shared_daemon):
        # Some of the tests call `python`.
        with shared_daemon.client() as client, client.start(variables={"PATH": "/workspace:/usr/bin:/bin"}) as capsule:
            capsule.symlink("python", "/usr/bin/python3")
            yield CapsuleSandbox(capsule)


def test_timeouts_and_long_output(capsule):
    sandbox = CapsuleSandbox(capsule, max_output_bytes=6)
    assert (sandbox.execute("sleep 99", timeout=1).exit_code, sandbox.execute("seq 100").output) == (124, "9\n100\n")
    assert sandbox.execute("seq 100").truncated
