import anyio
import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from capsule_client.integrations.pydantic_ai import CapsuleBackend


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    def attach_backend(self, daemon):
        made = []

        def make(ref=None):
            made.append(CapsuleBackend(ref, address=daemon.socket))
            return made[-1]

        yield make
        for backend in made:
            backend.close()

    @pytest.fixture
    def fresh_backend(self, attach_backend):
        return attach_backend

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def destroy_environment(self):
        return CapsuleBackend.destroy


@pytest.mark.anyio
async def test_destroying_during_the_start_leaves_no_capsule(daemon, client):
    backend = CapsuleBackend(address=daemon.socket)
    async with anyio.create_task_group() as group:
        group.start_soon(backend.capsule)
        group.start_soon(backend.destroy)
    assert backend.ref and client.capsules() == []
