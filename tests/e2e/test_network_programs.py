"""People's own programs through an allowlist, directly and behind a real proxy."""

import glob
import io
import json
import os
import subprocess
import zipfile

import pytest

from capsule_client import Network, SecretMount
from outside import new_world
from servers import serving_ssh
from support import USER_ID, need, needs_root, out, scratch_folder

pytestmark = needs_root
TOKEN = "real-token-0123456789"


@pytest.fixture(scope="module")
def world():
    with new_world() as world:
        world.api = world.serve(443, "api.test")
        world.proxy, _ = world.start_proxy()
        yield world


@pytest.fixture(scope="module", params=["directly", "behind a proxy"])
def start(request, world):
    variables = [
        f"SSL_CERT_FILE={world.folder}/ca.pem",
        *[f"https_proxy={world.proxy}"] * (request.param != "directly"),
    ]
    with world.start_daemon(*variables).client() as client:
        client.set_secret("key", TOKEN)
        key = SecretMount("key", "key", variable="KEY", hosts=["api.test"])
        yield lambda *allow: client.start(network=Network("allowlist", list(allow)), secret_mounts=[key])


def test_pip(world, start):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "print('tiny')")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    world.api.pages["/simple/tiny/"] = b'<a href="/tiny-1-py3-none-any.whl">it</a>', {"Content-Type": "text/html"}
    world.api.pages["/tiny-1-py3-none-any.whl"] = wheel.getvalue(), {}
    install = (
        "/usr/bin/python3 -m pip install -q --disable-pip-version-check -t . -i https://me:$KEY@api.test/simple tiny"
    )
    assert out(start(), f"{install} && python3 tiny.py") == "tiny\n"


def test_npm(world, start):
    need("npm")
    versions = {"1.0.0": {"name": "tiny", "version": "1.0.0"}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    world.api.pages["/tiny"] = json.dumps(listing).encode(), {"Content-Type": "application/json"}
    view = "npm view --no-update-notifier --registry https://api.test --//api.test/:_authToken=$KEY tiny version"
    assert out(start(), view) == "1.0.0\n" and world.api.requests[-1][0]["Authorization"] == f"Bearer {TOKEN}"


def test_go(world, start):
    need("go")
    capsule = start()
    program = """package main
    import ("io"; "net/http"; "os")
    func main() {
        request, _ := http.NewRequest("GET", "https://api.test/", nil)
        request.Header.Set("Authorization", os.Getenv("KEY"))
        answer, problem := http.DefaultClient.Do(request)
        if problem != nil { panic(problem) }
        io.Copy(os.Stdout, answer.Body)
    }"""
    capsule.write_file("get.go", program)
    assert out(capsule, "go run get.go") == "hello\n" and world.api.requests[-1][0]["Authorization"] == TOKEN


def test_git_over_ssh(world, start, scratch):
    need("sshd", "ssh")
    make = "git init -q it && git -C it -c user.name=me -c user.email=me@example.invalid commit -qm one --allow-empty"
    subprocess.run(make, shell=True, cwd=scratch, check=True)
    with world.entered(), serving_ssh(scratch, "0.0.0.0") as (port, _):
        capsule = start(f"other.test:{port}")
        capsule.write_file("key", (scratch / "user").read_bytes())
        ssh = "GIT_SSH_COMMAND='ssh -i key -oStrictHostKeyChecking=no'"
        clone = f"chmod 600 key; {ssh} git clone -q ssh://root@other.test:{port}{scratch}/it"
        assert out(capsule, f"{clone} && git -C it log --format=%s") == "one\n"


@pytest.fixture(scope="module")
def database(world):
    if not (found := glob.glob("/usr/lib/postgresql/*/bin/postgres")):
        pytest.skip("needs postgresql")
    with scratch_folder(USER_ID) as folder:
        as_user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        folder.chmod(0o777)
        make = [f"{os.path.dirname(found[0])}/initdb", "--no-sync", "-U", "me", "-A", "trust", folder / "data"]
        subprocess.run([*as_user, *make], check=True, capture_output=True, cwd="/")
        with (folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all 0.0.0.0/0 trust\n")
        argv = [*world.prefix(), *as_user, found[0], "-D", folder / "data", "-k", folder, "-h", "0.0.0.0"]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, cwd="/") as server:
            try:
                assert any(b"ready to accept" in line for line in server.stderr)
                yield
            finally:
                server.terminate()
                server.stderr.read()


def test_psql(start, database):
    capsule = start("other.test:5432", "localhost:5432")
    ask = "for host in other.test localhost; do psql -h $host -U me -Atc 'select 6 * 7' postgres; done"
    assert out(capsule, ask) == "42\n42\n"
