from pathlib import Path

import pytest

from capsule_client import FileError, NotFound, OperationFailed, SecretMount
from support import out

VALUE = "  first-line-of-it\r\nshort\nsecond-line-é\n"


@pytest.fixture
def capsule(any_client):
    any_client.set_secret("key", VALUE)
    yield any_client.start()
    any_client.delete_secret("key")


def test_a_secret_is_a_private_file_in_memory_and_a_variable(any_daemon, any_client, capsule):
    capsule.mount_secret(SecretMount("k", "key", variable="KEY"))
    assert (
        out(
            capsule, 'stat -c "%a %U" /mnt/secrets/k; stat -fc %T /mnt/secrets; printf %s "$KEY" | cmp - /mnt/secrets/k'
        )
        == "400 capsule\ntmpfs\n"
    )
    if any_daemon.info.features["users"]:
        assert out(capsule, "cat /mnt/secrets/k 2>/dev/null; echo ${KEY-unset}", user="nobody") == "unset\n"
    assert (any_client.secrets(), capsule.get().secret_mounts) == (["key"], [SecretMount("k", "key", variable="KEY")])
    with pytest.raises(OperationFailed, match="already"):
        capsule.mount_secret(SecretMount("k", "key"))
    capsule.unmount_secret("k")
    assert out(capsule, "ls /mnt/secrets; echo ${KEY-unset}") == "unset\n"
    assert any_daemon.files_with("first-line-of-it") == [f"{any_daemon.state}/secrets/{any_daemon.uid}-key"]


def test_no_call_gives_it_back(capsule, scratch):
    capsule.mount_secret(SecretMount("k", "key"))
    capsule.symlink("link", "/mnt/secrets/k")
    for attempt in (
        lambda: capsule.read_file("link"),
        lambda: capsule.download("/mnt", scratch),
        lambda: capsule.move("/mnt/secrets/k", "k"),
    ):
        with pytest.raises(FileError) as caught:
            attempt()
        assert caught.value.errno == "EACCES"


def test_it_is_masked_inline_streamed_and_on_disk(capsule):
    capsule.mount_secret(SecretMount("k", "key"))
    seen = []
    trickle = (
        "for n in $(seq 42); do tail -c +$n /mnt/secrets/k | head -c 1; done; printf first-line; cat /mnt/secrets/k >&2"
    )
    result = capsule.run(trickle, observe=lambda channel, text: channel == "stdout" and seen.append(text))
    masked = "  ***\r\nshort\n***\n"
    assert result.stdout == "".join(seen) == Path(result.stdout_path).read_bytes().decode() == masked + "first-line"
    assert (result.stderr, result.byte_count) == (masked, 2 * len(masked) + 10)
    assert "first-line-of" not in capsule.spawn("cat /mnt/secrets/k", interactive=True).wait().stdout
    assert out(capsule, "seq 300000 | tee f", retain=0) == "" and capsule.run("cat f").line_count == 300_000


def test_a_command_that_was_already_running_is_masked_too(capsule):
    early = capsule.spawn("echo before; read; tail -n 1 /mnt/secrets/k; (sleep 99 &)", input=True)
    early.expect("before")
    capsule.mount_secret(SecretMount("k", "key"))
    early.write("\n")
    assert early.wait().stdout == "before\n***\n"


def test_masking_can_be_turned_off_and_a_missing_secret_is_named(any_client, capsule):
    capsule.mount_secret(SecretMount("k", "key", redact=False))
    assert out(capsule, "cat /mnt/secrets/k") == VALUE
    with pytest.raises(NotFound, match="absent"):
        any_client.start(secret_mounts=[SecretMount("k", "absent")])


def test_a_fork_masks_what_its_parent_does(capsule):
    capsule.mount_secret(SecretMount("k", "key"))
    out(capsule, "cp /mnt/secrets/k copy")
    capsule.unmount_secret("k")
    assert out(capsule.fork()[0], "tail -n 1 copy") == "***\n"
