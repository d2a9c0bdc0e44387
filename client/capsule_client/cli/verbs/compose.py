"""`capsule compose`: run the services of a compose file."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import anyio
import msgspec
import yaml

from ...blocking import Client
from ...compose import Project, Stack, load_project
from ...compose.interpolation import literal
from ...compose.support import check_support
from ...wire.capsules import CapsuleSummary
from ...wire.errors import CapsuleError, NotFound
from .. import attached, values
from ..build_progress import BuildPrinter
from ..output import complain, print_json
from ..parser import Arguments, Parser, Verb, by_action
from ..service_logs import print_logs
from ..tables import between, print_table
from .exec import execute


def _project(arguments: Arguments, services: Sequence[str] = (), *, needs_file: bool = True) -> Project:
    """Read the project. For what is up already, its name is enough."""
    options: dict[str, Any] = {"name": arguments.project_name, "folder": arguments.project_directory}
    try:
        profiles = arguments.profile if needs_file else ["*"]
        project = load_project(
            *arguments.file, **options, env_files=arguments.env_files, profiles=profiles, services=services
        )
    except NotFound:
        if needs_file or arguments.file or not arguments.project_name:
            raise
        return load_project({}, **options)
    for name in sorted(project.unset) * needs_file:
        complain(f"the variable {name} is not set, and so is empty")
    return project


def _stack(client: Client, arguments: Arguments, project: Project | None = None) -> Stack:
    printers: dict[str, BuildPrinter] = {}
    return Stack(
        client,
        project or _project(arguments, needs_file=False),
        as_host_root=arguments.as_host_root,
        progress=None
        if getattr(arguments, "quiet", False)
        else lambda name, event: printers.setdefault(name, BuildPrinter(f"{name} "))(event),
    )


def _attend(stack: Stack, arguments: Arguments) -> int:
    """Print the logs until all services have ended, or the one that is waited for has, and then stop the rest."""
    ended: list[str] = []

    async def attend() -> None:
        def on_end(name: str) -> None:
            ended.append(name)
            if name == arguments.exit_code_from or arguments.abort_on_container_exit:
                scope.cancel()

        with anyio.CancelScope() as scope:
            await print_logs(stack.inner, list(await stack.inner.ps()), follow=True, on_end=on_end)

    stack.run(attend)
    stack.stop(timeout=arguments.timeout)
    deciding = arguments.exit_code_from or (arguments.abort_on_container_exit and ended and ended[0])
    status = stack.service(deciding).get().service if deciding else None
    return (status and status.exit_status) or 0


def _up(client: Client, a: Arguments) -> int:
    project = _project(a, a.services)
    project.with_dependencies([a.exit_code_from] if a.exit_code_from else [])
    stack = _stack(client, a, project)
    is_attended = not (a.detach or a.wait)
    before = stack.ps()
    for name, orphan in before.items():
        if a.remove_orphans and name not in project.services:
            client.capsule(orphan.id).delete()

    async def up() -> None:
        with anyio.move_on_after(a.wait_timeout or None) as patience:
            await stack.inner.up(
                a.services,
                wait=a.wait,
                build="always" if a.build else "never" if a.no_build else "missing",
                pull=a.pull,
                recreate=a.force_recreate,
                dependencies=not a.no_deps,
                ends_with_client=is_attended,
            )
        if patience.cancelled_caught:
            raise CapsuleError(f"the services were not ready within {a.wait_timeout:g} s")

    try:
        stack.run(up)
        for (name, port), address in stack.ports.items():
            complain(f"port {port} of {name} is at {address.host}:{address.port}")
        return _attend(stack, a) if is_attended else 0
    except BaseException as error:
        if not (before or isinstance(error, CapsuleError)):
            stack.down(timeout=a.timeout)
        raise


def _down(client: Client, arguments: Arguments) -> None:
    stack = _stack(client, arguments)
    stack.down(volumes=arguments.volumes, timeout=arguments.timeout)
    here = {image.name for image in client.images()} if arguments.rmi else set()
    for name, service in stack.inner.project.services.items():
        image = stack.inner.images.name_of(name)
        if image in here and (arguments.rmi == "all" or "image" not in service):
            here.remove(image)
            client.delete_image(image)


def _exec(client: Client, arguments: Arguments) -> int:
    if len(arguments.words) < 2:
        arguments.parser.error("name a service, and then a program")
    service, *words = arguments.words
    tty = not arguments.no_tty and os.isatty(0) and os.isatty(1)
    parser = Parser()
    attached.declare(parser)
    given = {key: getattr(arguments, key) for key in ("user", "workdir", "env", "detach", "parser")}
    own = {"capsule": _stack(client, arguments).service(service).id, "words": words[words[0] == "--" :], "tty": tty}
    return execute(client, Arguments(**vars(parser.parse_args([])) | given | own, shell=None, schedule="immediate"))


def _state(found: CapsuleSummary) -> dict[str, Any]:
    """Describe a service, under the names that Docker's JSON has."""
    status = found.service
    is_running = found.status == "Running"
    return {
        "ID": found.id,
        "Name": found.name,
        "Image": found.image,
        "State": "running" if is_running else "exited",
        "Health": (is_running and status and status.health) or "",
        "ExitCode": (status and status.exit_status) or 0,
    }


def _ps(client: Client, a: Arguments) -> None:
    found = {
        name: each
        for name, each in sorted(_stack(client, a).ps().items())
        if (a.all or each.status == "Running") and name in (a.services or [name])
    }
    states = [_state(each) | {"Service": name} for name, each in found.items()]
    if a.only_ids or a.only_services:
        sys.stdout.writelines(f"{state['ID' if a.only_ids else 'Service']}\n" for state in states)
    elif a.format == "json":
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(states))
    else:
        notes = [state["Health"] if state["State"] == "running" else str(state["ExitCode"]) for state in states]
        rows = (
            (
                state["Name"],
                state["Service"],
                state["Image"],
                state["State"] + f" ({note})" * bool(note),
                between(each.date_created),
            )
            for state, note, each in zip(states, notes, found.values(), strict=True)
        )
        print_table(("NAME", "SERVICE", "IMAGE", "STATUS", "AGE"), rows)


def _logs(client: Client, a: Arguments) -> None:
    stack = _stack(client, a)
    names = a.services or sorted(stack.ps())
    stack.run(lambda: print_logs(stack.inner, names, follow=a.follow, tail=a.tail, has_prefix=not a.no_log_prefix))


def _build(client: Client, a: Arguments) -> None:
    stack = _stack(client, a, _project(a, a.services))
    stack.build(a.services, no_cache=a.no_cache, arguments=dict(a.build_arg))


def _config(client: Client, a: Arguments) -> None:
    project = _project(a)
    check_support(project, list(project.services))
    if a.listing:
        names = (
            map(Stack(client, project).inner.images.name_of, project.services)
            if a.listing == "images"
            else project.model.get(a.listing, ())
        )
        sys.stdout.writelines(f"{name}\n" for name in names)
    elif a.format == "json" and not a.quiet:
        print_json(literal(project.model))
    elif not a.quiet:
        yaml.safe_dump(literal(project.model), sys.stdout, sort_keys=False, allow_unicode=True)


def _declare_up(up: Parser) -> None:
    add = up.add_argument
    add("-d", "--detach", action="store_true", help="return once they have started, instead of printing their logs")
    add("--wait", action="store_true", help="return once they are healthy")
    add("--wait-timeout", metavar="DURATION", type=values.duration, help="give up after this long")
    add("--build", action="store_true", help="build their images, even those that are there")
    add("--no-build", action="store_true", help="build no image")
    add("--pull", choices=["always", "missing", "never"], help="when to pull their images")
    add("--force-recreate", action="store_true", help="replace also those that have not changed")
    add("--no-deps", action="store_true", help="leave out the services that they depend on")
    add("--abort-on-container-exit", action="store_true", help="stop all when one ends, and exit as it did")
    add("--exit-code-from", metavar="SERVICE", help="stop all when this one ends, and exit as it did")


def _declare_exec(run: Parser) -> None:
    add = run.add_argument
    add("-T", "--no-tty", "--no-TTY", action="store_true", help="use no terminal")
    add("-i", "--interactive", "-t", "--tty", action="store_true", help="accepted, and the default")
    add("-d", "--detach", action="store_true", help="run it in the background")
    run.add_environment()
    add("words", nargs=argparse.REMAINDER, metavar="SERVICE PROGRAM", help="and its arguments")


def _declare(parser: Parser) -> None:
    add = parser.add_argument
    add("-f", "--file", metavar="FILE", action="append", default=[], help="a compose file; later ones add to it")
    add("-p", "--project-name", metavar="NAME", help="by default the file's `name`, or that of its folder")
    add("--project-directory", metavar="DIR", help="where relative paths start; by default, at the first file")
    add("--env-file", dest="env_files", metavar="FILE", action="append", default=[], help="instead of .env")
    add("--profile", metavar="NAME", action="append", default=[], help="include the services of this profile")
    add("--as-host-root", action="store_true", help="allow writing through to folders of root's outside the project")
    up = parser.add_action("up", "build, start and follow services", _up)
    down = parser.add_action("down", "stop and remove all services", _down)
    stop = parser.add_action(
        "stop", "stop services, and keep their files", lambda c, a: _stack(c, a).stop(a.services, timeout=a.timeout)
    )
    _declare_exec(parser.add_action("exec", "run a program in a service", _exec))
    ps = parser.add_action("ps", "list services", _ps)
    logs = parser.add_action("logs", "print services' output", _logs)
    build = parser.add_action("build", "build services' images", _build)
    config = parser.add_action("config", "check the project, and print it with all filled in", _config)
    _declare_up(up)
    for each in (up, stop, ps, logs, build):
        each.add_argument("services", metavar="SERVICE", nargs="*", help="by default, all")
    for each in (up, down, stop):
        each.add_argument(
            "-t", "--timeout", metavar="DURATION", type=values.duration, help="how long a service has to stop"
        )
    for each in (up, down):
        each.add_argument("--remove-orphans", action="store_true", help="remove services that the file no longer has")
    for each in (up, logs):
        each.add_argument("--no-color", action="store_true", help="accepted, and the default")
    down.add_argument("-v", "--volumes", action="store_true", help="remove the named volumes too")
    down.add_argument(
        "--rmi", choices=["local", "all"], help="remove the images that have no name of their own, or all"
    )
    ps.add_argument("-a", "--all", action="store_true", help="also those that have ended")
    ps.add_argument("-q", "--quiet", dest="only_ids", action="store_true", help="only their capsules' ids")
    ps.add_argument("--services", dest="only_services", action="store_true", help="only their names")
    ps.add_argument("--format", choices=["table", "json"], help="by default, table")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until they end")
    logs.add_argument("-n", "--tail", metavar="LINES", type=_lines, help="only the last so many of each")
    logs.add_argument("--no-log-prefix", action="store_true", help="without the service's name")
    build.add_argument("--no-cache", action="store_true", help="run every step again")
    build.add_argument(
        "--build-arg", metavar="NAME[=VALUE]", type=values.variable, action="append", default=[], help="set an ARG"
    )
    for each in (build, config):
        each.add_argument("-q", "--quiet", action="store_true", help="print only errors")
    config.add_argument("--format", choices=["yaml", "json"], help="by default, yaml")
    for name in ("services", "volumes", "networks", "images"):
        config.add_argument(f"--{name}", dest="listing", action="store_const", const=name, help=f"only list the {name}")


def _lines(text: str) -> int | None:
    return None if text == "all" else max(0, int(text))


VERB = Verb(_declare, by_action, ["compose up -d", "compose exec db psql", "compose -f ci.yaml down -v"])
