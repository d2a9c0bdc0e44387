"""What the client has to repeat for mypy's sake agrees with the original."""

import inspect
import subprocess
import sys

import msgspec
import pytest

from capsule_client import AsyncCapsule, AsyncClient, AsyncCommand, Capsule, Client, Command
from capsule_client.options import RunOptions, SpawnOptions, StartOptions
from capsule_client.wire.capsules import Start
from capsule_client.wire.commands import Run
from capsule_client.wire.operations import AddUser, MountSecret, MountVfs, Queued
from capsule_client.wire.settings import Mount, SecretMount, User

TWINS = [(AsyncClient, Client), (AsyncCapsule, Capsule), (AsyncCommand, Command)]
# The fields of `Run` that come from the method that was called and from its first argument.
IMPLIED = {"capsule_id", "executable", "arguments", "command", "wait_ms"}


def public_members(kind):
    return {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}


def field_names(struct):
    return {field.name for field in msgspec.structs.fields(struct)}


def parameters(method):
    return [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]


@pytest.mark.parametrize(("original", "twin"), TWINS)
def test_every_async_method_has_a_blocking_twin(original, twin):
    missing = sorted(public_members(original).keys() - public_members(twin).keys())
    lines = [f"{name} = _blocking({original.__name__}.{name})" for name in missing]
    assert not missing, f"add to class {twin.__name__} in client/capsule_client/blocking.py: {lines}"


@pytest.mark.parametrize(("original", "twin"), TWINS)
def test_a_twin_takes_the_same_arguments_and_calls_its_namesake(original, twin):
    for name, method in inspect.getmembers(twin, inspect.isfunction):
        if not name.startswith("_"):
            assert hasattr(original, name), f"write {name} on {original.__name__}, and derive the blocking one from it"
            assert method.__name__ == name, f"{twin.__name__}.{name} is derived from the wrong method"
            assert parameters(method) == parameters(getattr(original, name)), f"{twin.__name__}.{name} differs"


def test_every_start_parameter_has_a_keyword():
    wanted = field_names(Start) - {"virtual_file_system_mounts"} | {"mounts"}
    assert set(StartOptions.__annotations__) == wanted, (
        "give StartOptions, in client/capsule_client/options.py, one key for each field of wire.capsules.Start"
    )


@pytest.mark.parametrize(
    ("options", "only_here", "not_here"),
    [(RunOptions, {"terminal", "signal", "check"}, set()), (SpawnOptions, set(), {"observe"})],
)
def test_every_run_parameter_has_a_keyword(options, only_here, not_here):
    assert set(options.__annotations__) - only_here == field_names(Run) - IMPLIED - not_here, (
        "give CommandOptions, in client/capsule_client/options.py, one key for each field of wire.commands.Run"
    )


@pytest.mark.parametrize(("setting", "call"), [(Mount, MountVfs), (SecretMount, MountSecret), (User, AddUser)])
def test_a_start_setting_and_its_operation_have_the_same_fields(setting, call):
    of_the_request = {*field_names(Queued), "keep_changes"}

    def own_fields(struct):
        fields = [field for field in msgspec.structs.fields(struct) if field.name not in of_the_request]
        return {field.name: (field.type, field.default, field.default_factory) for field in fields}

    assert own_fields(setting) == own_fields(call), (
        f"give wire.settings.{setting.__name__} and wire.operations.{call.__name__} the same fields"
    )


def test_what_the_sandboxs_helpers_import_loads_no_library():
    code = """
import pkgutil, sys
before = set(sys.modules)
import capsule_client.trees, capsule_client.wire
for module in pkgutil.iter_modules(capsule_client.trees.__path__, "capsule_client.trees."):
    __import__(module.name)
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["capsule_client"]
