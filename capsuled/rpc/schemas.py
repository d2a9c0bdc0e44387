"""The published schemas, made from the wire types. `docs/reference/generate.py` writes them to `schemas/`."""

import ast
import functools
import importlib
import inspect
import itertools
import json
import pkgutil
from typing import Any

import msgspec

from capsule_client import wire
from capsule_client.wire.base import answer_type
from capsule_client.wire.commands import OutputChunk, Run
from capsule_client.wire.errors import BY_KIND
from capsule_client.wire.results import CapsuleProcessCommand, RunResult

from .features import version
from .methods import METHODS

Json = dict[str, Any]
DIALECT = "https://json-schema.org/draft/2020-12/schema"
# Requests that have the fields of a start setting, and so take its descriptions.
SAME_FIELDS = {"AddUser": "User", "MountSecret": "SecretMount", "MountVfs": "Mount"}


def _docstrings_below(body: list[ast.stmt]) -> dict[str, str]:
    """Map each name that is assigned in a module or class to the string on the next line, if there is one."""
    found = {}
    for statement, following in itertools.pairwise(body):
        match statement, following:
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                ast.Expr(value=ast.Constant(value=str(text))),
            ):
                found[name] = " ".join(text.split())
    return found


def _own_descriptions(definition: ast.ClassDef, aliases: dict[str, str]) -> dict[str, str]:
    """Map a class's fields to their own docstrings, or else to those of the type aliases that they use."""
    found = {}
    for field in definition.body:
        if isinstance(field, ast.AnnAssign):
            for part in ast.walk(field.annotation):
                if isinstance(part, ast.Name) and part.id in aliases:
                    found[ast.unparse(field.target)] = aliases[part.id]
    return found | _docstrings_below(definition.body)


@functools.cache
def _field_descriptions() -> dict[str, dict[str, str]]:
    """Map the name of each wire type to the descriptions of its fields, by their names on the wire.

    Python discards a string below a field, so it costs clients nothing, and has to be read from the source.
    """
    modules = [importlib.import_module(f"{wire.__name__}.{each.name}") for each in pkgutil.iter_modules(wire.__path__)]
    bodies = [ast.parse(inspect.getsource(module)).body for module in modules]
    statements = list(itertools.chain.from_iterable(bodies))
    aliases = _docstrings_below(statements)
    own = {each.name: _own_descriptions(each, aliases) for each in statements if isinstance(each, ast.ClassDef)}
    for request, setting in SAME_FIELDS.items():
        own[request] = own[setting] | own[request]
    structs = [kind for module in modules for kind in vars(module).values() if isinstance(kind, msgspec.StructMeta)]
    return {struct.__name__: _with_inherited(struct, own) for struct in structs}


def _with_inherited(struct: Any, own: dict[str, dict[str, str]]) -> dict[str, str]:
    """Gather the descriptions of a type's fields from it and from its bases."""
    texts: dict[str, str] = {}
    for base in reversed(struct.__mro__):
        texts |= own.get(base.__name__, {})
    names = zip(struct.__struct_fields__, struct.__struct_encode_fields__, strict=True)
    return {wire_name: texts[name] for name, wire_name in names if name in texts}


def _add_descriptions(definitions: Json) -> None:
    """Give each property of each definition its description, if it has one."""
    for definition in definitions.values():
        # The title of a generic type is like `Page[Change]`.
        type_name = definition["title"].partition("[")[0]
        properties = definition["properties"]
        for name, text in _field_descriptions()[type_name].items():
            properties[name] = properties[name] | {"description": text}


def _forbid_nulls(definitions: Json) -> None:
    """Take null out of `RunResult`'s optional fields. They are None in Python, but absent on the wire."""
    result = definitions.get("RunResult", {"properties": {}})
    for name, field in result["properties"].items():
        if name not in result["required"]:
            (result["properties"][name],) = (choice for choice in field["anyOf"] if choice != {"type": "null"})


def json_schema(kind: type) -> Json:
    """Return the JSON Schema of one wire type."""
    definitions = msgspec.json.schema(kind)["$defs"]
    _forbid_nulls(definitions)
    _add_descriptions(definitions)
    schema = {"$schema": DIALECT, **definitions.pop(kind.__name__)}
    return schema | ({"$defs": definitions} if definitions else {})


def _describe_parameter(name: str, schema: Json, *, required: bool) -> Json:
    """Return a parameter as OpenRPC lists it, with the description beside the schema."""
    rest = dict(schema)
    description = rest.pop("description", "")
    return {"name": name, "description": description, "required": required, "schema": rest}


def _describe_method(name: str, parameters: Json, answer: Json) -> Json:
    """Return a method as OpenRPC lists it, with the required parameters first."""
    params = [
        _describe_parameter(field, schema, required=field in parameters["required"])
        for field, schema in parameters["properties"].items()
    ]
    return {
        "name": name,
        "summary": inspect.getdoc(METHODS[name].call),
        "paramStructure": "by-name",
        "params": sorted(params, key=lambda param: not param["required"]),
        "result": {"name": "result", "schema": answer},
    }


@functools.cache
def openrpc() -> Json:
    """Return the OpenRPC document of every method that has a handler."""
    calls = [METHODS[name].call for name in sorted(METHODS)]
    kinds = [*map(answer_type, calls), *calls, OutputChunk]
    references, definitions = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    _forbid_nulls(definitions)
    _add_descriptions(definitions)
    methods = [
        _describe_method(call.method, definitions.pop(call.__name__), answer)
        for call, answer in zip(calls, references, strict=False)
    ]
    errors = {kind: {"code": error.code, "message": kind} for kind, error in BY_KIND.items()}
    return {
        "openrpc": "1.3.2",
        "info": {"title": "capsuled", "version": version()},
        "methods": methods,
        "components": {"schemas": definitions, "errors": errors},
    }


def documents() -> dict[str, str]:
    """Return the text of each file in `schemas/`, by its name."""
    found = {
        "run_command.response.json": json_schema(RunResult),
        "run_command.request.json": json_schema(Run),
        "capsule_process_command.json": json_schema(CapsuleProcessCommand),
        "openrpc.json": openrpc(),
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in found.items()}
