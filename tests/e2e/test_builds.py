"""Building images from Dockerfiles."""

import concurrent.futures
import gzip
import hashlib
import io
import os
import subprocess

import pytest

from archives import base_image, member, tar
from capsule_client import BuildFailed, Denied, InvalidParams, Limits, Network, NotFound
from outside import new_world
from servers import serving
from support import (
    BIN,
    IS_ROOT,
    USER_ID,
    eventually,
    make_tree,
    marker,
    need,
    needs_root,
    out,
    processes,
    running_daemon,
)

RANDOM = "RUN head -c 9 /dev/urandom | base64 >>/marks"


class Shop:
    """Builds in one context, on the image `base`."""

    def __init__(self, client, folder):
        self.client, self.context, self.events = client, folder / "context", []
        (folder / "base.tar").write_bytes(base_image())
        self.context.mkdir()
        client.import_image("base", folder / "base.tar")
        client.prune_build_cache()

    def build(self, *lines, files=(), name="made", **options):
        make_tree(self.context, dict(files))
        self.events = []
        text = "\n".join(lines if "FROM" in lines[0] else ["FROM base", *lines])
        return self.client.build(self.context, name, text=text, progress=self.events.append, **options)

    @property
    def ran(self):
        return [event.text.partition("] ")[2] for event in self.events if event.kind == "started"]

    def look(self, command, image="made"):
        with self.client.start(image=image) as capsule:
            return out(capsule, command).split()


@pytest.fixture
def shop(client, scratch):
    return Shop(client, scratch)


@pytest.fixture
def any_shop(any_client, scratch):
    return Shop(any_client, scratch)


def test_stages_users_and_each_kind_of_change(any_daemon, any_shop):
    any_shop.build(
        "FROM base AS first",
        "RUN mkdir -p /a/b /gone /again && echo one >/a/b/f && ln /a/b/f /a/hard && touch /again/old",
        "RUN mv /a /moved && rm -r /gone /again && mkdir /again",
        "FROM first",
        "COPY --from=first --chmod=g+w /moved /copy",
        "WORKDIR /tmp/own",
        "USER app",
        "RUN id -u >/tmp/who",
    )
    look = "cat /tmp/who /moved/b/f; id -u; pwd; stat -c '%h %a' /copy/hard; ls -d /a /gone /again/* 2>/dev/null; true"
    assert any_shop.look(look) == ["1000", "one", "1000", "/tmp/own", "2", "664"]
    assert [each.image for each in any_shop.client.capsules()] == ["made"]


def test_where_copies_go(shop):
    files = {"src/a": "a", "src/lib/b.py": "b", "src/lib/c.log": "", "one.txt": "1", "two.txt": "2", "it has": "x"}
    make_tree(shop.context, files)
    (shop.context / "src/link").symlink_to("/etc/passwd")
    (shop.context / "alias").symlink_to("one.txt")
    (shop.context / "t.tgz").write_bytes(gzip.compress(tar(member("../d/f", b"packed", uid=7))))
    shop.build(
        "WORKDIR /w",
        "COPY src tree",
        "COPY one.txt renamed",
        "COPY *.txt nothing* alias texts/",
        "COPY two.txt tree",
        """COPY ["it has", "."]""",
        "COPY --parents src/./**/*.py deep",
        "COPY --exclude=**/*.log --exclude=link --chown=app src few",
        "ADD t.tgz one.txt added/",
        "COPY t.tgz kept",
        "COPY one.txt /bin/",
    )
    assert shop.look("find . ! -type d | sort | tr ' ' _") == [
        f"./{path}"
        for path in """
        added/d/f added/one.txt deep/lib/b.py few/a few/lib/b.py it_has kept renamed texts/alias texts/one.txt
        texts/two.txt tree/a tree/lib/b.py tree/lib/c.log tree/link tree/two.txt
        """.split()
    ]
    look = "stat -c %u:%g few few/lib/b.py added/d/f tree/a; readlink tree/link; readlink /bin"
    look += "; cat /usr/bin/one.txt texts/alias"
    assert shop.look(look) == ["1000:1001", "1000:1001", "7:0", "0:0", "/etc/passwd", "usr/bin", "11"]


def test_nothing_outside_the_context_or_ignored_is_read(any_shop, scratch):
    make_tree(scratch, {"outside/private": "hunter2"})
    make_tree(
        any_shop.context, {".dockerignore": "\ufeff*\r\n!keep\r\n!out*\r\n", "keep/a": "", "drop/b": "", "key": ""}
    )
    for name, target in {"out": scratch / "outside", "out-up": "../outside", "out-key": "key"}.items():
        (any_shop.context / name).symlink_to(target)
    for source in ("../outside", "out/private", "out-up", "out-key", "key", f"{scratch}/outside"):
        with pytest.raises(BuildFailed, match=r"line 2.*(is not there|\.dockerignore)"):
            any_shop.build(f"COPY {source} /got")
    any_shop.build("COPY . /got")
    assert any_shop.look("cd /got; find . ! -type l | sort") == [".", "./keep", "./keep/a"]


@needs_root
def test_a_context_is_read_with_the_callers_rights_and_the_cache_is_each_users_own(daemon, shop, scratch):
    shop.build(RANDOM, files={"roots": "hunter2"})
    (shop.context / "roots").chmod(0o600)
    with daemon.client(USER_ID) as user:
        user.import_image("base", scratch / "base.tar")
        with pytest.raises(BuildFailed, match="Permission denied"):
            user.build(shop.context, text="FROM base\nCOPY roots /")
        with pytest.raises(Denied):
            user.build(shop.context, dockerfile=shop.context / "roots")
        user.build(shop.context, "made", text=f"FROM base\n{RANDOM}")
        assert out(user.start(image="made"), "cat /marks").split() != shop.look("cat /marks")


def test_a_step_runs_again_only_when_it_or_what_it_reads_has_changed(shop):
    lines = [
        "FROM base AS tool",
        "ARG NOISE",
        "RUN echo same >/tool; echo $NOISE >/noise",
        "FROM base AS unused",
        "RUN false",
    ]
    lines += ["FROM base", "COPY --from=tool /tool /", RANDOM, "COPY f /", "RUN --mount=src=g,target=/g cat /g >/seen"]
    first = shop.build(*lines, files={"f": "1", "g": "1", "other": "1"})
    assert len(shop.ran) == 5
    assert shop.build(*lines, files={"f": "1", "other": "2"}) == first and shop.ran == []
    shop.build(*lines, arguments={"NOISE": "x"})
    assert shop.ran == lines[2:3]
    shop.build(*lines, files={"g": "2"})
    assert shop.ran == lines[-1:] and shop.look("cat /seen; ls /g 2>/dev/null || :") == ["2"]
    (shop.context / "f").chmod(0o755)
    shop.build(*lines)
    assert shop.ran == lines[-2:]
    shop.build(*lines, no_cache=True)
    assert len(shop.ran) == 5


def test_stages_run_side_by_side_and_two_builds_do_the_work_once(shop, scratch):
    def build(name):
        shop.client.build(shop.context, name, text=text, progress=events.append)

    events = []
    wait = "until [ -e /tmp/go ]; do sleep 0.01; done"
    text = f"FROM base AS a\nRUN {wait}\nFROM base\nRUN {wait}; :\nCOPY --from=a /etc/group /"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        builds = [pool.submit(build, name) for name in ("one", "two")]
        eventually(lambda: [each.status for each in shop.client.capsules()] == ["Running"] * 2)
        for each in shop.client.capsules():
            shop.client.capsule(each.id).write_file("/tmp/go", "")
        for each in builds:
            each.result()
    assert sum(event.kind == "started" for event in events) == 3
    assert shop.client.inspect_image("one").digest == shop.client.inspect_image("two").digest


def test_the_mounts_of_a_step_leave_nothing_in_the_image(any_daemon, any_shop):
    any_shop.client.set_secret("stored", "from-the-store")
    mounts = "--mount=type=cache,target=/root/.cache/x --mount=target=/src,rw --mount=type=tmpfs,target=/fast"
    mounts += " --mount=type=secret,id=a --mount=type=secret,id=b,env=B --mount=type=secret,id=absent"
    step = f"RUN {mounts} cat /run/secrets/a; echo $B; touch /src/new /fast/x"
    step += "; echo $N >>/root/.cache/x/f; cp /root/.cache/x/f /log"
    for number in "12":
        options = {"secrets": {"a": "never-in-a-layer"}, "stored_secrets": {"b": "stored"}, "arguments": {"N": number}}
        any_shop.build("ARG N", step, files={"f": ""}, **options)
    assert b"".join(event.data for event in any_shop.events) == b"******\n"
    assert any_shop.look("cat /log; stat -c %a /root; ls -d /run /src /fast /root/.cache 2>/dev/null || :") == [
        "1",
        "2",
        "700",
    ]
    assert os.listdir(any_shop.context) == ["f"] and any_daemon.files_with("never-in-a-layer") == []


def test_scripts_triggers_and_an_empty_base(shop):
    shop.build(
        "ONBUILD COPY f /triggered",
        "RUN <<END",
        "#!/bin/awk -f",
        'BEGIN { print "awk" >"/said" }',
        "END",
        name="parent",
    )
    shop.build(
        "FROM parent AS p",
        "FROM scratch",
        "COPY --from=p /usr/bin /bin",
        "COPY --from=p /said /triggered /",
        files={"f": "f"},
    )
    assert shop.look("cat /said /triggered") == ["awk", "f"]
    assert shop.client.inspect_image("made").settings.on_build == []


def test_a_failure_names_its_cause_and_keeps_the_old_image_and_the_finished_steps(shop):
    old = shop.build("RUN true")
    with pytest.raises(InvalidParams, match="line 3"):
        shop.build(RANDOM, "RUN --mount=type=ssh true")
    assert shop.ran == []
    with pytest.raises(BuildFailed, match=r"(?s)line 3.*code 3.*last words"):
        shop.build(RANDOM, "RUN echo last words; exit 3")
    with pytest.raises(BuildFailed, match="nobody-here"):
        shop.build(RANDOM, "USER nobody-here", "RUN true")
    assert shop.ran == ["RUN true"] and shop.client.inspect_image("made").digest == old.digest
    with pytest.raises(InvalidParams, match="host's own programs"):
        shop.build("FROM host")


def test_steps_run_under_their_limits(shop, feature):
    feature("memoryLimit", "diskLimit")
    with pytest.raises(BuildFailed, match="memory"):
        shop.build("RUN tail /dev/zero", limits=Limits(memory_bytes=32 << 20))
    shop.build("RUN echo small >/f", limits=Limits(disk_bytes=8 << 20))
    assert shop.look("cat /f") == ["small"]


@pytest.mark.parametrize("who", ["client", "daemon"])
def test_an_interrupted_build_leaves_no_process_and_keeps_its_steps(own_daemon, scratch, who):
    with own_daemon.client() as client:
        shop, sleep = Shop(client, scratch), marker()
        make_tree(shop.context, {"Dockerfile": f"FROM base\n{RANDOM}\nRUN sleep {sleep}; :"})
        with subprocess.Popen([BIN / "capsule", "-H", own_daemon.socket, "build", "-q", shop.context]) as build:
            eventually(lambda: processes("sleep", sleep))
            if who == "daemon":
                own_daemon.crash()
            build.kill()
        if who == "daemon":
            own_daemon.start()
        eventually(lambda: not processes("sleep", sleep) and not client.capsules())
        shop.build(RANDOM)
        assert shop.ran == [] and len(shop.look("cat /marks")) == 1


def test_the_cache_keeps_to_its_size_and_images_keep_their_layers(scratch):
    with running_daemon(config='buildCacheBytes = "3M"') as daemon, daemon.client() as client:
        shop = Shop(client, scratch)
        steps = [f"RUN head -c 1200000 /dev/urandom >/f; echo {number} >/n" for number in range(3)]
        for number, step in enumerate(steps):
            shop.build(step, name=f"made{number}")
        assert shop.look("cat /n", "made0") == ["0"]
        assert [bool(shop.build(step) and shop.ran) for step in reversed(steps)] == [False, False, True]
        assert 2_000_000 < client.prune_build_cache() < 3 << 20
        daemon.clear()
        eventually(lambda: not list(daemon.state.glob("layers/run-*")))


def test_add_downloads_what_the_network_allows(any_shop, scratch):
    make_tree(scratch / "site", {"file.txt": "one"})
    with serving(scratch / "site") as port:
        url, allowed = f"http://localhost:{port}/file.txt", Network("allowlist", [f"localhost:{port}"])
        with pytest.raises(BuildFailed, match="download failed"):
            any_shop.build(f"ADD {url} /")
        for text in ("one", "two"):
            (scratch / "site/file.txt").write_text(text)
            any_shop.build(f"ADD {url} /got/", network=allowed)
            assert any_shop.look("stat -c %a /got/file.txt; cat /got/file.txt") == ["600", text]
        with pytest.raises(BuildFailed, match=hashlib.sha256(b"two").hexdigest()):
            any_shop.build(f"ADD --checksum=sha256:00 {url} /", network=allowed)


@needs_root
def test_steps_reach_public_addresses_unless_told_otherwise(scratch):
    with new_world() as world, world.start_daemon().client() as client:
        world.serve(80), world.serve(443, "api.test")
        shop = Shop(client, scratch)
        shop.build("RUN wget -qO /f api.test", "ADD https://api.test/g /")
        assert shop.look("cat /f /g") == ["hello"] * 2
        with pytest.raises(BuildFailed, match=r"--allow inner\.wild\.test would"):
            shop.build("RUN wget inner.wild.test")
        for flags, options in (("--network=none", {}), ("", {"network": Network("none")})):
            with pytest.raises(BuildFailed):
                shop.build(f"RUN {flags} wget other.test", **options)
        # Nothing here leads to a registry.
        with pytest.raises(InvalidParams, match=r"line 1: no image 'absent:1' is here, and it could not be pulled"):
            shop.build("FROM absent:1")


def test_the_cli_builds_and_runs_an_images_own_command(daemon, shop):
    text = 'FROM base\nARG WHO\nRUN --mount=type=secret,id=s,env=S printf "$WHO\\033[2J ${#S}"\n'
    text += 'ENTRYPOINT ["echo", "a"]\nCMD ["b"]\n'
    make_tree(shop.context, {"other.txt": text, "s": "12345"})
    words = ["-f", "other.txt", "--build-arg", "WHO=me", "--secret", "id=s,src=s", "-t", "app", "-t", "app:2", "."]
    built = daemon.cli("build", *words, cwd=shop.context)
    assert built.stdout == "app\n" and "#1 me\\x1b[2J 5\n" in built.stderr
    assert daemon.cli("run", "--image", "docker.io/library/app:latest").stdout == "a b\n"
    assert daemon.cli("run", "--image", "app:2", "--", "echo", "own").stdout == "own\n"
    assert "has no Dockerfile" in daemon.cli("build", shop.context).stderr
    (shop.context / "Dockerfile").write_text(text, "utf-16")
    assert "not UTF-8" in daemon.cli("build", shop.context).stderr


def test_a_tag_is_another_name_and_a_live_capsule_keeps_the_image_it_had(shop):
    client = shop.client
    shop.build("RUN echo old >/f")
    live = client.start(image="made")
    client.tag_image("made:latest", "kept")
    shop.build("RUN echo new >/f", name="made:latest")
    client.prune_build_cache()
    assert [image.name for image in client.images()] == ["base", "kept", "made:latest"]
    assert (shop.look("cat /f"), shop.look("cat /f", "kept"), out(live, "cat /f")) == (["new"], ["old"], "old\n")
    with pytest.raises(NotFound):
        client.tag_image("absent", "other")


def test_an_export_is_the_same_image_to_skopeo_and_to_us(any_shop, scratch):
    need("skopeo")
    client = any_shop.client
    first = "RUN mkdir -p /d/e /gone && touch /d/old && echo x >/f && ln /f /g && (chown 5:6 /f || :) && chmod 4750 /f"
    any_shop.build(first, "RUN rm -r /d /gone && mkdir /d && touch /d/new", 'CMD ["x"]', "EXPOSE 80", "VOLUME /v/w")
    with (scratch / "out.tar").open("wb") as file:
        client.export_image("made", file)
    look = "find / -xdev -exec stat -c '%n:%a:%u:%g' {} + | sort; stat -c %h /g"
    # skopeo unpacks the second kind with its owners, which takes root.
    for kind in ("docker-archive", "oci-archive")[: 1 + IS_ROOT]:
        copy = ["skopeo", "--insecure-policy", "copy", "-q", f"{kind}:{scratch}/out.tar", f"oci:{scratch}/{kind}"]
        subprocess.run(copy, check=True)
        subprocess.run(["chmod", "-R", "a+rX", scratch / kind], check=True)
        client.import_image(kind, f"oci:{scratch}/{kind}")
        assert any_shop.look(look, kind) == any_shop.look(look)
        assert client.inspect_image(kind).settings == client.inspect_image("made").settings
    with pytest.raises(Exception, match="host's own programs"):
        client.export_image("host", io.BytesIO())


def test_where_copies_go_and_what_they_bring_along(shop):
    make_tree(shop.context, {"a": "one", "b": "two", "e/x/z": "deep"})
    for folder, mode in ((".", 0o700), ("e", 0o700), ("e/x", 0o750)):
        (shop.context / folder).chmod(mode)
    shop.build(
        "RUN mkdir /n && echo kept >/t && ln -s /t /n/a",
        "COPY . /all",
        "COPY e /new",
        "COPY a /n/",
        "COPY a b /several",
        "COPY --parents e/x/z /parents/",
    )
    look = "stat -c %a /all /new /parents/e /parents/e/x; cat /t; stat -c %F /n/a; ls /several"
    with shop.client.start(image="made", default_user="root") as capsule:
        assert out(capsule, look).split() == "755 755 700 750 kept regular file a b".split()
    with pytest.raises(BuildFailed, match="end it with a slash"):
        shop.build("COPY [ab] /one")


def test_each_option_of_a_mount_is_honoured(shop):
    shop.build(
        "ENV TOKEN=placeholder",
        "RUN --mount=type=secret,id=s,env=TOKEN echo ${#TOKEN} >/marks",
        "RUN --mount=type=tmpfs,target=/m,size=1m head -c 2000000 /dev/zero >/m/big || echo full >>/marks",
        "RUN --mount=source=a,target=/a,rw echo two >>/a && cat /a >>/marks",
        files={"a": "one\n"},
        secrets={"s": b"four"},
    )
    assert shop.look("cat /marks") == ["4", "full", "one", "two"]
    assert (shop.context / "a").read_text() == "one\n"
    with pytest.raises(InvalidParams, match="sharing"):
        shop.build("RUN --mount=type=cache,target=/c,sharing=bogus true")
