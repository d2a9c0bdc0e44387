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
