import concurrent.futures
import gzip
import io
import json
import lzma
import os
import socket
import struct
import subprocess
import tarfile
import uuid

import pytest

from archives import Layout, busybox, docker_archive, link, member, oci, tar
from capsule_client import Conflict, Denied, InvalidParams, Mount, NotFound
from capsule_client.wire.images import ImportImage
from capsuled.linux.platform import ARCHITECTURE
from capsuled.workers.helpers.as_caller.formats import zstd
from support import USER_ID, eventually, make_tree, need, needs_root, out


def saved(folder, data, name="source"):
    (folder / name).write_bytes(data)
    return folder / name


def layers_of(daemon):
    return set(os.listdir(daemon.state / "layers"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lambda data: lzma.compress(data, preset=0), zstd.compress])
def test_a_root_with_no_python_bash_or_account_files(any_client, scratch, compress):
    seen = []
    root = busybox(link("etc/resolv.conf", "../run/absent"))
    image = any_client.import_image("bare", saved(scratch, compress(root)), progress=seen.append)
    capsule = any_client.start(image="bare")
    capsule.write_file("note", "hi\n")
    assert out(capsule, "id -u; cat note; stat -c %a /tmp /bin; wc -l </etc/resolv.conf") == "0\nhi\n1777\n755\n1\n"
    assert (any_client.images(), image.size_bytes) == ([image], len(root)) and seen
    with pytest.raises(Conflict, match="uses the image"):
        any_client.delete_image("bare")


LOWER = [member(f"app/{name}") for name in ("gone", "kept", "reset/old", "again/old", "file-to-be/inner")]
UPPER = [
    member(f"app/{name}")
    for name in (".wh.gone", "reset/new", "reset/.wh..wh..opq", ".wh.again", "again/new", "file-to-be")
]
SETTINGS = {"Env": ["PATH=/bin", "A=b=c"], "WorkingDir": "/app", "User": "web", "Entrypoint": ["/bin/absent"]}
ACCOUNTS = (
    member("etc/passwd", b"web:x:1000:50::/home/web:/bin/sh\n"),
    member("home/web", kind=tarfile.DIRTYPE, uid=1000, gid=50),
)


@pytest.mark.parametrize("kind", ["oci", "oci-archive", "docker-archive", "docker-archive.gz"])
def test_layers_whiteouts_and_settings(any_client, scratch, kind):
    layers = [busybox(*LOWER, *ACCOUNTS), tar(), tar(*UPPER), tar()]
    source = oci(scratch / "layout", layers, **SETTINGS)
    if kind == "oci-archive":
        subprocess.run(["tar", "-C", scratch / "layout", "-cf", scratch / "source", "."], check=True)
    elif kind != "oci":
        saved(scratch, (gzip.compress if kind.endswith(".gz") else bytes)(docker_archive(layers, **SETTINGS)))
    any_client.import_image("layered", source if kind == "oci" else f"{kind.removesuffix('.gz')}:{scratch}/source")
    capsule = any_client.start(
        image="layered", mounts=[Mount("m", host_path=make_tree(scratch / "m", {"f": ""}, USER_ID), mode="readWrite")]
    )
    shown = out(capsule, "touch ~/x /mnt/m/x; echo $PWD $(id -u) $HOME $A; find . -type f | sort")
    assert shown.split() == ["/app", "1000", "/home/web", "b=c", "./again/new", "./file-to-be", "./kept", "./reset/new"]
    assert (scratch / "m/x").stat().st_uid == (scratch / "m").stat().st_uid


def test_owners_modes_links_and_users(client, scratch, feature):
    feature("users")
    members = [member("s", b"x", mode=0o4711, uid=7, gid=8, mtime=1000), link("hard", "s", tarfile.LNKTYPE), *ACCOUNTS]
    members += [member("far", uid=10**6), member("dev/sda", kind=tarfile.BLKTYPE), member("disk", kind=tarfile.BLKTYPE)]
    client.import_image("owners", oci(scratch / "l", [busybox(*members)], User="77"))
    capsule = client.start(image="owners")
    assert (
        out(capsule, "stat -c '%a %u:%g %h %Y' /hard; stat -c %u /far; ls /disk; id -g")
        == "4711 7:8 2 1000\n65534\n0\n"
    )
    capsule.add_user("new")
    assert out(capsule, "id -u", user="new") == "1001\n"


def test_a_folder_and_its_tar_give_the_same_tree(any_daemon, any_client, scratch):
    with tarfile.open(fileobj=io.BytesIO(busybox(link("bin/hard", "bin/busybox", tarfile.LNKTYPE)))) as archive:
        archive.extraction_filter = lambda entry, _: entry
        archive.extractall(scratch / "root")
    with open(scratch / "root/sparse", "wb") as file:
        file.seek(3_000_000)
        file.write(b"end")
    make_tree(scratch / "root", {"é" * 120: ""}, any_daemon.uid)
    subprocess.run(
        ["tar", "--sparse", "--owner=0", "--group=0", "-C", scratch / "root", "-cf", scratch / "source", "."],
        check=True,
    )
    any_client.import_image("folder", scratch / "root")
    any_client.import_image("tar", scratch / "source")
    listing = "cd /; find bin é* sparse ! -type d | sort | while read f; do stat -c '%n %a %u %s %h' $f; done"
    listing += "; busybox md5sum sparse"
    assert out(any_client.start(image="folder"), listing) == out(any_client.start(image="tar"), listing)


def test_holes_in_a_folder_are_neither_read_nor_stored(client, scratch):
    with (scratch / "holes").open("wb") as file:
        for offset in (2**20, 2**41):
            os.pwrite(file.fileno(), b"data", offset)
    (scratch / "after").write_text("whole")
    (scratch / "empty").touch()
    os.truncate(scratch / "empty", 2**40)
    assert client.import_image("sparse", scratch).size_bytes < 2**20
    capsule = client.start(image="sparse")
    assert [capsule.read_file("/holes", offset - 1, 9) for offset in (2**20, 2**41)] == [b"\0data\0\0\0\0", b"\0data"]
    assert (capsule.read_file("/after"), capsule.stat("/empty").size) == (b"whole", 2**40)


def test_no_member_lands_outside_the_image(any_client, scratch):
    outside = make_tree(scratch / "outside", {"file": "host"})
    outside.chmod(0o777)
    escapes = [member(f"../../../../../../..{outside}/one"), member(f"{outside}/two"), link("out", str(outside))]
    escapes += [member("out/three"), link("f", f"{outside}/file"), member("f", b"image"), member("out/.wh.file")]
    escapes += [link("proc", "/etc"), link("dev", "/")]
    any_client.import_image("escapes", saved(scratch, busybox(*escapes)))
    assert out(any_client.start(image="escapes"), f"ls {outside} /proc/self/ns/net").split()[-3:] == [
        "one",
        "three",
        "two",
    ]
    with pytest.raises(InvalidParams, match="cannot unpack h"):
        any_client.import_image(
            "hard", saved(scratch, tar(link("h", f"../../../../..{outside}/file", tarfile.LNKTYPE)))
        )
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "host"}


def flip_a_byte(folder):
    source = oci(folder, [tar(member("a", os.urandom(50_000)))])
    blob = max((folder / "blobs/sha256").iterdir(), key=lambda path: path.stat().st_size)
    blob.write_bytes(blob.read_bytes()[:4] + b"1234" + blob.read_bytes()[8:])
    return source


def bad_index(folder, text):
    source = oci(folder, [])
    (folder / "index.json").write_text(text)
    return source


TWO = tar(member("a", b"x" * 2000), member("b"))
BAD = {
    "not a whole tar": [b"", b"plain text\n" * 100, TWO[:1000], TWO[:2560], TWO[:2560] + b"junk" * 300],
    "cut short": [
        compress(tar(member("a", os.urandom(9999))))[:-3] for compress in (gzip.compress, lzma.compress, zstd.compress)
    ],
    "write docker-archive:": [docker_archive([TWO])],
    "does not match its digest": [flip_a_byte],
    "is for linux/other": [lambda folder: oci(folder, [], architecture="other")],
    "malformed": [lambda folder: bad_index(folder, "{"), lambda folder: oci(folder, [], Env=7)],
    "not a digest": [lambda folder: bad_index(folder, '{"manifests": [{"digest": "sha256:../../x"}]}')],
    "missing": [lambda folder: f"docker-archive:{saved(folder.parent, TWO)}"],
}


@pytest.mark.parametrize(("why", "source"), [pytest.param(why, each, id=why) for why in BAD for each in BAD[why]])
def test_a_bad_source_is_explained_and_leaves_nothing(daemon, client, scratch, why, source):
    client.start()
    before = layers_of(daemon)
    with pytest.raises(InvalidParams, match=why):
        client.import_image("bad", source(scratch / "layout") if callable(source) else saved(scratch, source))
    assert client.images() == [] and layers_of(daemon) <= before


def test_the_hosts_architecture_and_a_named_image_are_chosen(client, scratch):
    layout = Layout(scratch / "l")
    choices = [
        layout.manifest([busybox(member("which", name.encode()))], architecture=name)
        | {"platform": {"os": "linux", "architecture": name}}
        for name in ("other", ARCHITECTURE)
    ]
    both = [layout.blob(layout.index(*choices), "index.v1+json"), layout.manifest([])]
    source = layout.finish(
        *(
            each | {"annotations": {"org.opencontainers.image.ref.name": name}}
            for each, name in zip(both, "ab", strict=True)
        )
    )
    with pytest.raises(InvalidParams, match=r"several images.*\(a, b\)"):
        client.import_image("chosen", source)
    client.import_image("chosen", f"{source}:a")
    assert out(client.start(image="chosen"), "cat /which") == ARCHITECTURE


@pytest.mark.parametrize("nested", [False, True])
def test_an_index_may_list_other_things_and_other_variants(client, scratch, nested):
    layout, platform = Layout(scratch / "l"), {"os": "linux", "architecture": ARCHITECTURE}
    listed = [
        layout.blob(b"<a/>", "") | {"mediaType": "application/xml"},
        layout.manifest([]) | {"artifactType": "application/spdx+json"},
        layout.manifest([tar(member("which", b"v9"))]) | {"platform": platform | {"variant": "v9"}},
        layout.manifest([tar(member("which", b"plain"))]) | {"platform": platform},
    ]
    top = [layout.blob(layout.index(*listed), "index.v1+json")] if nested else listed
    client.import_image("i", layout.finish(*top))
    assert client.start(image="i").read_file("/which") == b"plain"


def test_a_whole_name_goes_before_the_end_of_another(client, scratch):
    layout = Layout(scratch / "l")
    listed = [
        layout.manifest([tar(member("which", name.encode()))])
        | {"annotations": {"org.opencontainers.image.ref.name": name}}
        for name in ("debug/v1", "v1")
    ]
    client.import_image("i", f"{layout.finish(*listed)}:v1")
    assert client.start(image="i").read_file("/which") == b"v1"


def test_accounts_and_etc_may_be_links(client, scratch, feature):
    feature("users")
    members = [link("etc", "/usr/etc"), link("usr/etc/passwd", "../../store/passwd")]
    members.append(member("store/passwd", b"web:x:1000:50::/:/bin/sh\n"))
    client.import_image("linked", oci(scratch / "l", [busybox(*members)], User="1000"))
    assert out(client.start(image="linked"), "id -g; id -un; cat /etc/hostname") == "50\nweb\ncapsule\n"


def test_access_control_lists_are_kept(client, scratch, feature):
    feature("users")
    entries = (1, 6, -1), (2, 4, 7), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    headers = {"SCHILY.xattr.system.posix_acl_access": os.fsdecode(acl)}
    client.import_image("acl", saved(scratch, busybox(member("f", b"x", mode=0o640, gid=8, pax_headers=headers))))
    capsule = client.start(image="acl")
    assert [capsule.run("cat /f", user=user).stdout for user in ("7:7", "8:8")] == ["x", ""]


def test_equal_layers_are_stored_once_and_go_with_their_last_user(daemon, client, scratch):
    client.start().delete()
    base, before = busybox(member("unique", os.urandom(8))), layers_of(daemon)
    client.import_image("one", oci(scratch / "1", [base, tar(member("1"))]))
    first = layers_of(daemon)
    client.import_image("two", oci(scratch / "2", [base, tar(member("2"))]))
    assert len(layers_of(daemon) - first) == 1
    with client.start(image="two") as ended:
        pass
    client.delete_image("one")
    client.delete_image("two")
    assert ended.read_file("/2") == b""
    ended.delete()
    eventually(lambda: layers_of(daemon) <= before)


def test_names_and_ids(client, scratch):
    call = ImportImage("once", str(saved(scratch, TWO)), id=str(uuid.uuid4()))
    assert client.call(call) == client.call(call)
    for other in (
        ImportImage("other", call.source, id=call.id),
        ImportImage("once", call.source),
        ImportImage("host", call.source),
    ):
        with pytest.raises(Conflict):
            client.call(other)
    with pytest.raises(NotFound, match="absent"):
        client.import_image("other", scratch / "absent")


@needs_root
def test_a_source_is_read_with_the_callers_rights_and_a_digest_opens_no_door(daemon, client, scratch):
    source = oci(scratch / "l", [busybox(member("private"))])
    client.import_image("roots", source)
    layer = max((scratch / "l/blobs/sha256").iterdir(), key=lambda path: path.stat().st_size)
    layer.write_bytes(tar())
    saved(scratch, TWO).chmod(0o600)
    with daemon.client(USER_ID) as other:
        assert other.images() == []
        with pytest.raises(NotFound):
            other.start(image="roots")
        with pytest.raises(Denied):
            other.import_image("mine", scratch / "source")
        with pytest.raises(InvalidParams, match="digest"):
            other.import_image("mine", source)


def test_a_pull_from_a_registry(any_daemon, any_client, scratch):
    need("skopeo", "docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(scratch / "r")}},
        "http": {"addr": address},
    }
    argv = ["docker-registry", "serve", saved(scratch, json.dumps(settings).encode())]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
        try:
            push = [
                "skopeo",
                "copy",
                "--dest-tls-verify=false",
                oci(scratch / "l", [busybox()], Env=["A=1"]),
                f"docker://{address}/t:1",
            ]
            eventually(lambda: subprocess.run(push, capture_output=True).returncode == 0)
            any_client.import_image("pulled", f"docker://{address}/t:1")
            pinned = json.loads((scratch / "l/index.json").read_text())["manifests"][0]["digest"]
            any_client.import_image("pinned", f"docker://{address}/t:1@{pinned}")
            with pytest.raises(InvalidParams, match="manifest unknown"):
                any_client.import_image("absent", f"docker://{address}/t:2")
        finally:
            registry.terminate()
    assert out(any_client.start(image="pulled"), "echo $A") == "1\n"
    assert os.listdir(any_daemon.state / "pulls") == []


def test_layers_are_applied_as_containerd_does(any_daemon, any_client, scratch):
    def folder(name, mode, uid=0):
        return member(name, kind=tarfile.DIRTYPE, mode=mode, uid=uid)

    listed = tar(
        folder("tmp", 0o1777), folder("etc", 0o751, 5), folder("a", 0o750, 7), folder("a/b", 0o710), folder("c", 0o700)
    )
    device = member("null", kind=tarfile.CHRTYPE), link("also", "null", tarfile.LNKTYPE)
    unlisted = tar(member("tmp/x"), member("a/b/x"), member("a/.wh.y"), member("c/x"), *device)
    layers = [busybox(), listed, unlisted, tar(member("a/b/z"), folder("c", 0o711))]
    any_client.import_image("layered", oci(scratch / "one", layers, Volumes={"/a/data": {}}))
    any_client.import_image("other", oci(scratch / "two", [busybox(), unlisted]))
    look = "stat -c %a /tmp /etc /a /a/b /c"
    assert out(any_client.start(image="layered"), f"{look} /a/data").split() == [
        "1777",
        "751",
        "750",
        "710",
        "711",
        "755",
    ]
    assert out(any_client.start(image="other"), look).split() == ["755"] * 5
    if any_daemon.ids != "single":
        assert out(any_client.start(image="layered"), "stat -c %u /etc /a").split() == ["5", "7"]


def test_a_skippable_frame_and_a_compressed_archive(client, scratch):
    client.import_image("framed", saved(scratch, struct.pack("<II4x", 0x184D2A53, 4) + zstd.compress(busybox())))
    archive = gzip.compress(docker_archive([busybox(), tar(member("f", b"upper"))]))
    client.import_image("saved", f"docker-archive:{saved(scratch, archive)}")
    assert out(client.start(image="framed"), "true") + out(client.start(image="saved"), "cat /f") == "upper"


def test_two_imports_under_one_id_at_once_make_one_image(client, scratch):
    call = ImportImage("twice", str(saved(scratch, busybox())), id=str(uuid.uuid4()))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(client.call, [call] * 3)) == client.images() * 3


def test_a_missing_image_is_pulled_with_the_login_that_is_stored(daemon, client, scratch, monkeypatch):
    need("skopeo", "docker-registry", "perl")
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
    hashed = subprocess.check_output(["perl", "-e", 'print crypt("word", q($2a$04$) . "a" x 21 . "e")'])
    settings = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": address}}
    settings["auth"] = {"htpasswd": {"realm": "tests", "path": str(saved(scratch, b"me:" + hashed, "logins"))}}
    argv = ["docker-registry", "serve", saved(scratch, json.dumps(settings).encode())]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
        try:
            source = oci(scratch / "l", [busybox(member("f", b"pulled"))], Cmd=["cat", "/f"])
            push = [
                "skopeo",
                "copy",
                "--dest-tls-verify=false",
                "--dest-creds=me:word",
                source,
                f"docker://{address}/t",
            ]
            eventually(lambda: subprocess.run(push, capture_output=True).returncode == 0)
            monkeypatch.setenv("DOCKER_CONFIG", str(scratch))
            assert "could not be pulled" in daemon.cli("run", "--image", f"{address}/t").stderr
            saved(scratch, json.dumps({"auths": {address: {"auth": "bWU6d29yZA=="}}}).encode(), "config.json")
            assert daemon.cli("run", "--image", f"{address}/t").stdout == "pulled"
            client.delete_image(f"{address}/t:latest")
            client.build(scratch, "made", text=f"FROM {address}/t:latest")
        finally:
            registry.terminate()
    assert (
        daemon.cli("run", "--image", "made").stdout == daemon.cli("run", "--image", f"{address}/t").stdout == "pulled"
    )
