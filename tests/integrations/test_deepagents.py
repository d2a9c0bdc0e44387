import subprocess
from pathlib import Path

import pytest
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests

from capsule_client.integrations.deepagents import CapsuleSandbox

pytestmark = pytest.mark.anyio

# `BaseSandbox` overwrites a file, and its glob gives whole paths of files alone. These tests expect otherwise.
CONTRADICTED = """
    test_write_existing_file_fails test_glob test_glob_basic_pattern test_glob_with_directories
    test_glob_hidden_files_explicitly test_glob_with_character_class test_glob_with_question_mark
""".split()


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Plain(BaseSandbox):
    """No capsule at all: `subprocess` and files of the host."""

    id = "plain"

    def execute(self, command, *, timeout=None):
        done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return ExecuteResponse(done.stdout, done.returncode)

    def upload_files(self, files):
        for path, data in files:
            Path(path).write_bytes(data)
        return [FileUploadResponse(path) for path, _ in files]

    def download_files(self, paths):
        return [FileDownloadResponse(path, Path(path).read_bytes()) for path in paths]


@pytest.mark.parametrize("name", CONTRADICTED)
def test_each_expected_failure_fails_without_a_capsule_too(name, tmp_path):
    suite = TestConformance()
    suite.test_write_new_file(Plain(), str(tmp_path))
    with pytest.raises(AssertionError):
        getattr(suite, name)(Plain(), str(tmp_path / "own"))


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(autouse=True)
    def _expect_contradictions(self, request):
        if request.node.name in CONTRADICTED:
            request.applymarker(pytest.mark.xfail(raises=AssertionError, reason="deepagents itself behaves otherwise"))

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


async def test_the_file_tools_see_all_of_their_output(capsule):
    sandbox = CapsuleSandbox(capsule, max_output_bytes=1000)
    capsule.run("seq -f 'line %g' 100000 >lines; mkdir many; cd many; seq 500 | xargs touch")
    for found in (sandbox.grep("line", "/workspace/lines"), await sandbox.agrep("line", "/workspace/lines")):
        assert [match["line"] for match in found.matches] == list(range(1, 100_001))
    assert len(sandbox.ls("/workspace/many").entries) == len(sandbox.glob("*", "/workspace/many").matches) == 500
    assert sandbox.read("/workspace/lines").error is None
    capsule.run("yes line $(printf %01000d 0) | head -c 70M >lines")
    assert "ask for less" in sandbox.grep("line", "/workspace/lines").error


def test_a_command_that_cannot_be_sent_is_a_failed_one(capsule):
    found = CapsuleSandbox(capsule).execute("echo a\0b")
    assert found.exit_code == 126 and "NUL" in found.output
