"""A model vendor's SDK in a capsule, with a key that is filled in and an answer that is streamed."""

import json
import sys

import pytest

from capsule_client import Mount, SecretMount
from outside import new_world
from support import needs_root

PROGRAM = """import anthropic
client = anthropic.Anthropic(base_url="https://api.test")
for event in client.messages.create(model="any", max_tokens=9, messages=[], stream=True):
    print(event.delta.text, flush=True)"""


def event(text):
    data = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    return f"event: content_block_delta\ndata: {json.dumps(data)}\n\n".encode()


@needs_root
@pytest.mark.parametrize("is_behind_a_proxy", [False, True])
def test_a_streamed_answer_arrives_piece_by_piece(is_behind_a_proxy):
    with new_world() as world:
        api = world.serve(443, "api.test")
        api.events = event("first"), event("last")
        proxy = [f"https_proxy={world.start_proxy()[0]}"] if is_behind_a_proxy else []
        with world.start_daemon(f"SSL_CERT_FILE={world.folder}/ca.pem", *proxy).client() as client:
            client.set_secret("key", "real-token")
            folders = {sys.prefix, sys.base_prefix} - {"/usr"}
            capsule = client.start(
                mounts=[Mount(f"python{number}", host_path=each, target=each) for number, each in enumerate(folders)],
                secret_mounts=[SecretMount("key", "key", variable="ANTHROPIC_API_KEY", hosts=["api.test"])],
            )
            command = capsule.spawn([sys.executable, "-c", PROGRAM])
            command.expect("first")
            api.may_go_on.set()
            assert command.wait().stdout == "first\nlast\n"
            assert any(value.endswith("real-token") for value in api.requests[0][0].values())
