"""`capsule build`: build an image from a Dockerfile."""

import argparse
import functools
import os
import sys
from pathlib import Path

from ...blocking import Client
from ...wire.errors import InvalidParams
from ...wire.settings import Limits, Network, NetworkMode
from .. import values
from ..build_progress import BuildPrinter
from ..output import print_json
from ..parser import Arguments, Parser, Verb

SECRET = "NAME | id=ID,src=FILE | id=ID,env=VARIABLE"


def _secret(text: str) -> dict[str, str]:
    pairs = (field.partition("=") for field in (text if "=" in text else f"id={text}").split(","))
    fields = {"src" if key == "source" else key: value for key, _, value in pairs}
    if not fields.get("id") or fields.keys() - {"id", "src", "env", "type"}:
        raise argparse.ArgumentTypeError(f"{text!r} is not {SECRET}")
    return fields


def _declare(parser: Parser) -> None:
    add = parser.add_argument
    many = functools.partial(add, action="append", default=[])
    add("context", metavar="CONTEXT", help="the folder that COPY reads from")
    many("-t", "--tag", metavar="NAME", help="a name for the image")
    add("-f", "--file", metavar="FILE", help="the Dockerfile, or - for standard input; by default, the context's")
    many("--build-arg", metavar="NAME[=VALUE]", help="set an ARG; with no value, from your environment")
    add("--target", metavar="STAGE", help="build this stage; by default, the last")
    many(
        "--secret",
        metavar="SECRET",
        type=_secret,
        help="for RUN --mount: a stored NAME, id=ID,src=FILE or id=ID,env=VARIABLE",
    )
    add("--no-cache", action="store_true", help="run every step again")
    many("--allow", metavar="HOST[:PORT]", help="let steps reach only these, instead of every public address")
    add("--network", choices=["none", "allowlist", "full"], help="what steps reach")
    add("-m", "--memory", metavar="SIZE", type=values.size, help="each step's memory limit")
    add("--cpus", metavar="COUNT", type=float, help="how many cores' time a step may use")
    add("-q", "--quiet", action="store_true", help="show no steps")
    parser.add_json()


def _secrets(given: list[dict[str, str]]) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return the values of the secrets that are read here, and the names of those that are stored."""
    read, stored = {}, {}
    for fields in given:
        id = fields["id"]
        variable = fields.get("env") or (fields.get("src", id) if fields.get("type") == "env" else None)
        if variable is not None:
            if variable not in os.environ:
                raise InvalidParams(f"the variable {variable}, for the secret {id}, is not set")
            read[id] = os.fsencode(os.environ[variable])
        elif "src" in fields:
            read[id] = Path(fields["src"]).expanduser().read_bytes()
        else:
            stored[id] = id
    return read, stored


def _build(client: Client, arguments: Arguments) -> None:
    pairs = (each.partition("=") for each in arguments.build_arg)
    secrets, stored = _secrets(arguments.secret)
    mode: NetworkMode = arguments.network or "allowlist"
    is_piped = arguments.file == "-"
    image = client.build(
        arguments.context,
        arguments.tag,
        dockerfile=None if is_piped else arguments.file,
        text=sys.stdin.read() if is_piped else None,
        arguments={
            name: value if equals else os.environ[name] for name, equals, value in pairs if equals or name in os.environ
        },
        target=arguments.target,
        secrets=secrets,
        stored_secrets=stored,
        no_cache=arguments.no_cache,
        network=Network(mode, arguments.allow) if arguments.network or arguments.allow else None,
        limits=Limits(arguments.memory, arguments.cpus),
        progress=None if arguments.quiet else BuildPrinter(),
    )
    if arguments.json:
        print_json(image)
    else:
        print(image.name)


VERB = Verb(_declare, _build, ["build -t app .", "build -t app --target test --build-arg VERSION=2 -f ci/Dockerfile ."])
