"""The published schemas, generated from the wire types: `python -m capsuled.rpc.schemas schemas`."""

import functools
import inspect
import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from capsule_client.wire.base import answer_type
from capsule_client.wire.commands import OutputChunk, Run
from capsule_client.wire.errors import BY_KIND
from capsule_client.wire.results import CapsuleProcessCommand, RunResult

from .features import version
from .methods import METHODS

Json = dict[str, Any]
DIALECT = "https://json-schema.org/draft/2020-12/schema"


def _correct(definitions: Json) -> Json:
    """In Python an absent field of a result reads as None. On the wire it is never null."""
    result = definitions.get("RunResult", {"properties": {}})
    for name, field in result["properties"].items():
        if name not in result["required"]:
            (result["properties"][name],) = (choice for choice in field["anyOf"] if choice != {"type": "null"})
    return definitions


def json_schema(kind: type) -> Json:
    definitions = _correct(msgspec.json.schema(kind)["$defs"])
    schema = {"$schema": DIALECT, **definitions.pop(kind.__name__)}
    return schema | ({"$defs": definitions} if definitions else {})


def _describe_method(name: str, parameters: Json, answer: Json) -> Json:
    return {
        "name": name,
        "summary": inspect.getdoc(METHODS[name].call),
        "paramStructure": "by-name",
        "params": [
            {"name": field, "required": field in parameters["required"], "schema": schema}
            for field, schema in sorted(
                parameters["properties"].items(), key=lambda p: p[0] not in parameters["required"]
            )
        ],
        "result": {"name": "result", "schema": answer},
    }


@functools.cache
def openrpc() -> Json:
    calls = [METHODS[name].call for name in sorted(METHODS)]
    kinds = [*map(answer_type, calls), *calls, OutputChunk]
    references, definitions = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    methods = [
        _describe_method(call.method, definitions.pop(call.__name__), answer)
        for call, answer in zip(calls, references, strict=False)
    ]
    errors = {kind: {"code": error.code, "message": kind} for kind, error in BY_KIND.items()}
    return {
        "openrpc": "1.3.2",
        "info": {"title": "capsuled", "version": version()},
        "methods": methods,
        "components": {"schemas": _correct(definitions), "errors": errors},
    }


def documents() -> dict[str, str]:
    found = {
        "run_command.response.json": json_schema(RunResult),
        "run_command.request.json": json_schema(Run),
        "capsule_process_command.json": json_schema(CapsuleProcessCommand),
        "openrpc.json": openrpc(),
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in found.items()}


if __name__ == "__main__":
    from . import handlers  # noqa: F401 - importing them fills the method table

    for file_name, text in documents().items():
        Path(sys.argv[1], file_name).write_text(text)
