"""Everything that a user of the protocol or the client meets says what it is."""

import inspect

import pytest

import capsule_client
from capsule_client import AbortSignal, AsyncCapsule, AsyncClient, AsyncCommand, Capsule, Client, Command
from capsuled.rpc import handlers, schemas  # noqa: F401 - importing the handlers fills the method table

REMEDY = "put a docstring below each of these fields, in client/capsule_client/wire/"


def references(schema):
    """Yield the name of each type that a schema refers to."""
    if isinstance(schema, dict):
        if "$ref" in schema:
            yield schema["$ref"].rpartition("/")[2]
        yield from references(list(schema.values()))
    elif isinstance(schema, list):
        for item in schema:
            yield from references(item)


def parameters_of(name):
    (method,) = (method for method in schemas.openrpc()["methods"] if method["name"] == name)
    return {param["name"]: param["description"] for param in method["params"]}


def test_every_parameter_is_described():
    methods = schemas.openrpc()["methods"]
    missing = [
        (each["name"], param["name"]) for each in methods for param in each["params"] if not param["description"]
    ]
    assert methods and not missing, f"{REMEDY}: {missing}"


def test_every_field_of_a_nested_parameter_is_described():
    document = schemas.openrpc()
    types = document["components"]["schemas"]
    names = list(references([method["params"] for method in document["methods"]]))
    missing = set()
    for name in names:
        names += set(references(types[name])) - set(names)
        missing |= {(name, field) for field, schema in types[name]["properties"].items() if "description" not in schema}
    assert "Limits" in names and not missing, f"{REMEDY}: {sorted(missing)}"


def test_a_description_comes_from_the_field_or_its_base_or_its_alias():
    described = parameters_of("files.read")
    assert described["offset"] == "The byte to start at."
    assert described["path"].startswith("A path in the capsule")
    assert described["user"].startswith("The name or uid")


def test_every_method_has_a_summary_of_its_own():
    missing = [name for name, method in schemas.METHODS.items() if not method.call.__doc__]
    assert not missing, f"give the request classes of these methods a docstring: {missing}"


def test_every_public_class_has_a_docstring():
    assert [name for name in capsule_client.__all__ if not getattr(capsule_client, name).__doc__] == []


@pytest.mark.parametrize("kind", [AsyncClient, AsyncCapsule, AsyncCommand, Client, Capsule, Command, AbortSignal])
def test_every_public_method_and_property_has_a_docstring(kind):
    assert [name for name, member in inspect.getmembers(kind) if name[0] != "_" and not member.__doc__] == []
