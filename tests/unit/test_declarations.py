"""What the daemon declares once agrees with the wire types, and a class's name has one meaning."""

import ast
import collections
import importlib
import pkgutil
import typing

import capsule_client.wire
import capsuled.rpc.handlers
from capsule_client.wire.base import Call
from capsule_client.wire.capsules import Start
from capsule_client.wire.results import OperationType
from capsuled.capsules.operations.table import BY_TYPE
from capsuled.capsules.record import NOT_KEPT, options_to_keep
from capsuled.rpc.methods import METHODS
from support import ROOT


def modules_of(package):
    return [
        importlib.import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]


def test_every_request_has_a_handler():
    assert capsuled.rpc.handlers
    members = [each for module in modules_of(capsule_client.wire) for each in vars(module).values()]
    calls = {each for each in members if isinstance(each, type) and issubclass(each, Call) and "method" in vars(each)}
    assert {call.method for call in calls} == set(METHODS)


def test_every_operation_has_an_entry():
    assert {*BY_TYPE, "Command"} == set(typing.get_args(OperationType))


def test_a_start_option_is_stored_unless_it_is_listed():
    assert set(NOT_KEPT) < set(Start.__struct_fields__)
    call = Start(labels={"kept": "yes"}, variables={"TOKEN": "never"}, name="mine")
    assert options_to_keep(call) == Start(labels={"kept": "yes"})


def test_no_two_classes_of_the_daemon_have_one_name():
    places = collections.defaultdict(list)
    for path in (ROOT / "capsuled").rglob("*.py"):
        # The events are declared for the workers there, and again for the daemon's decoder.
        if path != ROOT / "capsuled/link/events.py":
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    places[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_worker_enters_a_context_through_a_stack():
    """On Python 3.15 that imports `inspect`, which a worker that has given up its rights may be unable to do."""
    folders = ["capsuled/workers", "capsuled/link", "capsuled/linux", "client/capsule_client/trees"]
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert paths and [path for path in paths if "enter_context" in path.read_text()] == []
