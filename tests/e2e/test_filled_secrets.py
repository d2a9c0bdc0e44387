"""Secrets that the gateway fills in, and that no capsule holds."""

import base64
import subprocess

import pytest

from capsule_client import Denied, InvalidParams, Network, NotFound, SecretMount
from capsuled.network.certificates import make_authority
from outside import new_world
from support import USER_ID, eventually, need, needs_root, out

pytestmark = needs_root
TOKEN = "real/token+0123456789"
KEY = SecretMount("key", "key", variable="KEY", hosts=["api.test"])
CURL = 'curl -sS -H "Authorization: $KEY"'


@pytest.fixture(scope="module")
def world():
    with new_world() as world:
        world.api = world.serve(443, "api.test")
        yield world


@pytest.fixture(scope="module")
def shared_daemon(world):
    return world.start_daemon()


@pytest.fixture
def capsule(client):
    client.set_secret("key", f"{TOKEN}\n")
    return client.start(secret_mounts=[KEY])


def last_key(server):
    return server.requests[-1][0]["Authorization"]


JAVA = """class Get { public static void main(String[] a) throws Exception {
  var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create("https://api.test/"));
  request.header("Authorization", System.getenv("KEY"));
  var text = java.net.http.HttpResponse.BodyHandlers.ofString();
  System.out.print(java.net.http.HttpClient.newHttpClient().send(request.build(), text).body()); } }"""
PROGRAMS = {
    "curl": f"{CURL} https://api.test",
    "python3": """python3 -c 'import os, urllib.request as u
request = u.Request("https://api.test", headers={"Authorization": os.environ["KEY"]})
print(u.urlopen(request).read().decode(), end="")'""",
    "node": """node -e 'fetch("https://api.test", {headers: {Authorization: process.env.KEY}})
.then(answer => answer.text()).then(text => process.stdout.write(text))'""",
    "java": f"cat >Get.java <<'END'\n{JAVA}\nEND\njava -XX:TieredStopAtLevel=1 Get.java",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_trust_the_gateway_with_no_step_by_the_user(world, capsule, program):
    need(program)
    assert out(capsule, PROGRAMS[program]) == "hello\n" and last_key(world.api) == TOKEN


def test_git_logs_in_with_a_placeholder(world, capsule, scratch):
    make = "git init -qb main && git -c user.name=me -c user.email=me@example.invalid commit -q --allow-empty -m first"
    subprocess.run(f"{make} && git update-server-info", shell=True, cwd=scratch, check=True)
    files = (path for path in (scratch / ".git").rglob("*") if path.is_file())
    world.api.pages |= {f"/{path.relative_to(scratch)}": (path.read_bytes(), {}) for path in files}
    login = "http.extraHeader=Authorization: Basic $(printf me:$KEY | base64 -w0)"
    assert (
        out(capsule, f'git -c "{login}" clone -q https://api.test/.git got && git -C got log --format=%s') == "first\n"
    )
    assert last_key(world.api) == f"Basic {base64.b64encode(f'me:{TOKEN}'.encode()).decode()}"


def test_only_headers_are_filled_and_only_where_all_names_agree(world, client, capsule):
    other = world.serve(8443, "api.test")
    capsule.set_network(Network("allowlist", ["api.test:8443", "other.test"]))
    placeholder = out(capsule, "printf $KEY")
    capsule.write_file("body", body := placeholder.encode() * 50_000)
    out(capsule, f"{CURL} --data-binary @body https://api.test")
    assert (last_key(world.api), world.api.requests[-1][1]) == (TOKEN, body)
    for words in (
        "-H 'Host: other.test' https://api.test",
        "--request-target https://other.test/ https://api.test",
        "-k https://other.test",
    ):
        out(capsule, f"{CURL} {words}")
        assert last_key(world.api) == placeholder
    out(capsule, f"{CURL} https://api.test:8443")
    assert last_key(other) == placeholder
    count = len(world.api.requests)
    assert capsule.run(
        f"{CURL} -k --connect-to other.test:443:api.test:443 -H 'Host: api.test' https://other.test"
    ).exit_code
    assert len(world.api.requests) == count


@pytest.mark.parametrize("way", ["echo", "gzip", "zstd", "pieces"])
def test_an_echo_becomes_the_placeholder_again(capsule, way):
    placeholder = out(capsule, "printf $KEY")
    basic = f"Basic {base64.b64encode(f'me:{placeholder}'.encode()).decode()}"
    assert out(capsule, f"{CURL} --compressed https://api.test/{way} https://api.test/{way}") == placeholder * 2
    assert out(capsule, f'curl -sS --http1.0 -u "me:$KEY" https://api.test/{way}') == basic
    assert f"X-Echo: {placeholder}" in out(capsule, f"{CURL} -I https://api.test/echo")


def test_what_cannot_be_searched_or_is_cut_short_does_not_pass_for_an_answer(client, capsule):
    assert out(capsule, f"{CURL} https://api.test/br").startswith("capsuled: the answer was compressed")
    for words in ("https://api.test/short", "https://api.test/short.gz", "--http1.0 https://api.test/short"):
        assert capsule.run(f"{CURL} {words}").exit_code
    client.set_secret("key", f"{TOKEN}\nmore")
    assert "line break" in (said := out(capsule, f"{CURL} https://api.test")) and TOKEN not in said


UPLOAD = """import http.client, sys
connection = http.client.HTTPSConnection("api.test")
connection.request("PUT", sys.argv[1], bytes(8_000_000))
print(connection.getresponse().status)"""


def test_an_answer_that_comes_during_an_upload_is_not_lost_and_cuts_nothing(world, capsule):
    assert [out(capsule, ["python3", "-c", UPLOAD, "/413"]) for _ in range(3)] == ["413\n"] * 3
    assert out(capsule, ["python3", "-c", UPLOAD, "/200"]) == "200\n"
    eventually(lambda: world.api.requests and len(world.api.requests[-1][1]) == 8_000_000)


def test_a_stream_is_not_held_back(world, capsule):
    world.api.events = b"data: first\n\nword", b"data: last\n\n"
    command = capsule.spawn(f"{CURL} -N https://api.test/events")
    command.expect("data: first\n\nword")
    world.api.may_go_on.set()
    assert command.wait().stdout == "data: first\n\nworddata: last\n\n"


def test_a_websocket_passes_and_is_searched_too(world, capsule):
    need("node")
    script = """const peer = new WebSocket("wss://api.test/socket", {headers: {Authorization: process.env.KEY}})
    peer.onopen = () => peer.send("go"); peer.onmessage = message => console.log(message.data === process.env.KEY)"""
    assert out(capsule, ["node", "-e", script]) == "true\n" and last_key(world.api) == TOKEN


def test_a_server_that_is_not_trusted_gets_nothing(world, client):
    stranger, misnamed = world.serve(9443, "api.test", make_authority()), world.serve(9444, "other.test")
    client.set_secret("key", TOKEN)
    capsule = client.start(
        secret_mounts=[SecretMount("key", "key", None, "KEY", hosts=["api.test:9443", "api.test:9444"])]
    )
    assert out(capsule, f"{CURL} https://api.test:9443 https://api.test:9444").count("could not be verified") == 2
    assert stranger.requests == misnamed.requests == []


KEPT_OPEN = """import http.client, os, sys
connection = http.client.HTTPSConnection("api.test")
for line in sys.stdin:
    connection.request("GET", "/", headers={"Authorization": os.environ["KEY"]})
    connection.getresponse().read()
    print("sent", line, flush=True)"""


def test_a_new_value_counts_at_once_and_unmounting_ends_its_use(world, client, capsule):
    command = capsule.spawn(["python3", "-c", KEPT_OPEN], input=True, schedule="immediate")
    for number, value in enumerate([TOKEN, "second-value", None]):
        client.set_secret("key", value) if value else client.delete_secret("key")
        command.write(f"{number}\n")
        command.expect(f"sent {number}")
        assert last_key(world.api) == (value or out(capsule, "printf $KEY"))
    capsule.unmount_secret("key")
    command.write("again\n")
    assert command.wait().exit_code == 1 and capsule.run("curl https://api.test").exit_code


@pytest.mark.parametrize("ids", [None, "range", "single"])
def test_the_value_is_never_in_a_capsule_a_snapshot_or_a_log_and_works_after_a_restart(world, ids):
    daemon = world.start_daemon(ids=ids)
    with daemon.client() as client:
        client.set_secret("key", TOKEN)
        capsule = client.start(secret_mounts=[KEY])
        address = out(capsule, "getent hosts x.test api.test").split()[2]
        daemon.restart()
        (fork,) = capsule.fork()
        for each, words in ((capsule, f"--resolve api.test:443:{address}"), (fork, "")):
            world.api.requests.clear()
            seen = out(
                each,
                f"env; cat /mnt/secrets/* /dev/.capsule/trust.pem; {CURL} {words} -i https://api.test/echo | tee kept",
            )
            assert TOKEN not in seen and "PRIVATE KEY" not in seen and last_key(world.api) == TOKEN
        capsule.snapshot("saved")
        assert daemon.files_with(TOKEN) == [f"{daemon.state}/secrets/{daemon.uid}-key"]


def test_only_the_owners_secrets_are_filled_in(daemon, client):
    client.set_secret("key", TOKEN)
    with daemon.client(USER_ID) as user:
        with pytest.raises(NotFound):
            user.start(secret_mounts=[KEY])
        theirs = user.start()
        with pytest.raises(NotFound):
            client.capsule(theirs.id).mount_secret(KEY)
        user.set_secret("key", "the-users-own")
        theirs.mount_secret(KEY)
        with pytest.raises(Denied):
            client.capsule(theirs.id).fork()
    with pytest.raises(InvalidParams, match="one host"):
        client.start(secret_mounts=[SecretMount("key", "key", hosts=["*.api.test"])])
