"""Write protocol.md, client.md, cli.md and `schemas/` from the code: `python docs/reference/generate.py`.

Types and usage lines are formatted here, since those of `inspect` and `argparse` vary with Python and the terminal.
"""

import annotationlib
import argparse
import collections
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

import capsule_client
import capsuled.rpc.handlers  # noqa: F401 - importing them fills the method table
from capsule_client.cli.main import VERBS, load_verb
from capsuled.rpc.schemas import documents, openrpc

Json = dict[str, Any]
NOTICE = "<!-- Do not edit. `python docs/reference/generate.py` writes this page from the code. -->"


def code(text: object) -> str:
    return f"`{text}`"


def listing(names: Iterable[str]) -> str:
    return ", ".join(map(code, names))


def anchor(heading: str) -> str:
    """Return the fragment that GitHub gives a heading."""
    return "#" + re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Format a table without its empty columns, or nothing if it has no rows."""
    columns = [column for column in zip(headers, *rows, strict=True) if any(column[1:])]
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    ]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if lines else ""


# The protocol


class Field(NamedTuple):
    name: str
    kind: str
    default: str
    meaning: str


def json_type(schema: Json) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if page := re.fullmatch(r"Page_(\w+)_", name):
            return "page of " + json_type({"type": "string"} if page[1] == "str" else {"$ref": page[1]})
        return f"[{name}]({anchor(name)})"
    if "anyOf" in schema:
        return " or ".join(map(json_type, schema["anyOf"]))
    if "enum" in schema:
        return listing(schema["enum"])
    if "items" in schema:
        return f"list of {json_type(schema['items'])}"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"map to {json_type(schema['additionalProperties'])}"
    return schema.get("contentEncoding") or schema.get("format") or schema.get("type", "any")


def description(schema: Json) -> str:
    """Return a schema's description, which for a nullable value may be on one of its choices."""
    return schema.get("description") or next(filter(None, map(description, schema.get("anyOf", []))), "")


def field(name: str, schema: Json, meaning: str = "") -> Field:
    kind, default = json_type(schema), ""
    if "default" in schema and schema["default"] is None:
        kind = kind.removesuffix(" or null")
    elif "default" in schema:
        default = code(json.dumps(schema["default"]))
    return Field(name, kind, default, meaning or description(schema))


def field_table(title: str, fields: Iterable[Field]) -> str:
    """Neighbours that differ only in their names share a row."""
    groups = itertools.groupby(fields, key=lambda each: each[1:])
    rows = [(listing(each.name for each in group), *rest) for rest, group in groups]
    return table((title, "Type", "Default", "Meaning"), rows)


def parameters_of(method: Json) -> list[Field]:
    return [field(each["name"], each["schema"], each.get("description", "")) for each in method["params"]]


def common_parameters(methods: list[Json]) -> list[Field]:
    """Return the commonest form of each parameter, if at least four methods have that form."""
    counts = collections.Counter(each for method in methods for each in parameters_of(method))
    common: dict[str, Field] = {}
    for each, count in counts.most_common():
        if count >= 4:
            common.setdefault(each.name, each)
    return sorted(common.values())


def protocol_types(schemas: Json) -> Iterator[str]:
    types = {
        name: [field(*each) for each in schema["properties"].items()]
        for name, schema in sorted(schemas.items())
        if not name.startswith("Page_")
    }
    for name, fields in types.items():
        yield f"### {name}"
        yield description(schemas[name])
        base = next((other for other, its in types.items() if len(its) > 3 and {*its} < {*fields}), None)
        if base:
            yield f"It has the fields of [{base}]({anchor(base)}), and:"
        yield field_table("Field", [each for each in fields if each not in types.get(base, [])])


def protocol_page() -> Iterator[str]:
    document = openrpc()
    methods = document["methods"]
    common = common_parameters(methods)
    yield "# Protocol reference"
    yield (
        "Every method and type. [The wire](wire.md) has the rules that they share, and\n"
        "[`openrpc.json`](../../schemas/openrpc.json) the bounds of each value. `?` marks an optional parameter."
    )
    yield "## Common parameters"
    yield "A method's own table leaves these out, unless they differ there."
    yield field_table("Parameter", common)
    for family, members in itertools.groupby(methods, key=lambda method: method["name"].partition(".")[0]):
        yield f"## {family}.*"
        for method in members:
            names = ", ".join(each["name"] + "?" * (not each["required"]) for each in method["params"])
            yield f"### {method['name']}"
            yield f"`({names})` → {json_type(method['result']['schema'])}"
            yield method["summary"]
            yield field_table("Parameter", [each for each in parameters_of(method) if each not in common])
    yield "## Types"
    yield from protocol_types(document["components"]["schemas"])


# The Python client


def python_type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is None or hint is type(None):
        return "None"
    if hint is ...:
        return "..."
    if isinstance(hint, list):
        return f"[{', '.join(map(python_type, hint))}]"
    if isinstance(hint, annotationlib.ForwardRef):
        return hint.__forward_arg__
    if isinstance(hint, typing.TypeAliasType):
        return python_type(hint.__value__)
    if origin is typing.Annotated:
        return python_type(arguments[0])
    if origin is typing.Union:
        return " | ".join(map(python_type, arguments))
    if origin is typing.Literal:
        return " | ".join(map(json.dumps, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(python_type, arguments))}]"
    # A blocking method has the annotations of the async one that it drives.
    return re.sub(r"^Async(?=(Capsule|Command|Client)$)", "", hint.__name__)


def signature_of(function: Any) -> inspect.Signature:
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def call_text(name: str, function: Any) -> str:
    signature = signature_of(function)
    words = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if each.kind is each.VAR_KEYWORD:
            words.append(f"**{each.name}")
        elif each.name != "self":
            hint = "" if each.annotation is each.empty else f": {python_type(each.annotation)}"
            words.append(each.name + hint + ("" if each.default is each.empty else f" = {each.default!r}"))
    answer = signature.return_annotation
    return f"{name}({', '.join(words)})" + ("" if answer in (None, signature.empty) else f" -> {python_type(answer)}")


def docstring(*candidates: object) -> str:
    """Return the first docstring that is not inherited."""
    return next((inspect.cleandoc(each.__doc__) for each in candidates if each is not None and each.__doc__), "")


def bullet(head: str, *paragraphs: str) -> str:
    body = "\n\n".join(filter(None, paragraphs))
    return re.sub(r"\n(?=.)", "\n  ", f"- {head}<br>\n{body}" if body else f"- {head}")


def options_of(function: Any) -> str:
    for each in signature_of(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            return f"Options: {listing(typing.get_type_hints(*typing.get_args(each.annotation)))}."
    return ""


def members_of(kind: type) -> Iterator[str]:
    twin = getattr(capsule_client, f"Async{kind.__name__}", None)
    if "__init__" in vars(kind) and "inner" not in signature_of(kind.__init__).parameters:
        yield bullet(code(call_text(kind.__name__, kind.__init__)), docstring(kind.__init__))
    for name, member in collections.ChainMap(*map(vars, kind.__mro__)).items():
        if name.startswith("_") and name != "__iter__":
            continue
        text = docstring(member, getattr(twin, name.replace("__iter__", "__aiter__"), None))
        if isinstance(member, property):
            yield bullet(code(f"{name}: {python_type(signature_of(member.fget).return_annotation)}"), text)
        elif inspect.isfunction(member):
            yield bullet(code(call_text(name, member)), text, options_of(member))


def record(kind: Any) -> str:
    name = kind.__name__
    if issubclass(kind, msgspec.Struct):
        fields = ", ".join(each.name + "?" * (not each.required) for each in msgspec.structs.fields(kind))
    else:
        fields = ", ".join(each + "?" * (each in kind._field_defaults) for each in kind._fields)
    on_wire = name in openrpc()["components"]["schemas"]
    head = f"[`{name}`](protocol.md{anchor(name)})" if on_wire else code(name)
    return bullet(f"{head} `({fields})`", docstring(kind))


def client_page() -> Iterator[str]:
    public = {name: getattr(capsule_client, name) for name in capsule_client.__all__ if not name.startswith("Async")}
    errors = [kind for kind in public.values() if issubclass(kind, Exception)]
    records = [kind for kind in public.values() if issubclass(kind, (msgspec.Struct, tuple))]
    others = [name for name, kind in public.items() if kind not in errors + records]
    yield "# Client reference"
    yield (
        "Every public name of `capsule_client`. `AsyncClient`, `AsyncCapsule` and `AsyncCommand` have the methods of\n"
        "their blocking twins. [Using the client](python.md) explains options, cancelling and reconnecting."
    )
    for name in dict.fromkeys(["Client", "Capsule", "Command", *others]):
        yield f"## {name}"
        yield docstring(public[name])
        yield "\n".join(members_of(public[name]))
    yield "## Settings and results"
    yield "`?` marks an optional field. The links lead to each field's type and meaning."
    yield "\n".join(map(record, records))
    yield "## Errors"
    rows = [(code(kind.__name__), listing(b.__name__ for b in kind.__bases__), docstring(kind)) for kind in errors]
    yield table(("Class", "Derives from", "Meaning"), rows)


# The CLI

Option = tuple[str, str]


def placeholder(action: argparse.Action) -> str:
    name = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    return {0: "", "?": f"[{name}]", "*": f"[{name} ...]", "+": f"{name} [{name} ...]"}.get(action.nargs, name)


def shown_actions(parser: Any) -> list[argparse.Action]:
    hidden = (argparse._HelpAction, argparse._SubParsersAction)
    return [each for each in parser._actions if each.help != argparse.SUPPRESS and not isinstance(each, hidden)]


def arguments_of(parser: Any) -> list[Option]:
    return [
        (code(f"{', '.join(each.option_strings)} {placeholder(each)}".strip()), each.help.replace("%%", "%"))
        for each in shown_actions(parser)
        if each.help
    ]


def long_flag(option: Option) -> str:
    words = re.split(r"[ ,]+", option[0].strip("`"))
    return next((word for word in words if word.startswith("--")), words[0])


def usage(words: str, parser: Any) -> str:
    actions = shown_actions(parser)
    options = ["[options]"] if any(each.option_strings for each in actions) else []
    positional = [placeholder(each) for each in actions if not each.option_strings]
    return code(parser.usage or " ".join(["capsule", words, *options, *positional]))


def shared_options(parsers: dict[str, Any]) -> dict[tuple[str, ...], list[Option]]:
    """Group options by the verbs that have them, and keep each group that saves six rows or more."""
    users = collections.defaultdict(list)
    for words, parser in parsers.items():
        for option in arguments_of(parser):
            users[option].append(words)
    groups = collections.defaultdict(list)
    for option, verbs in users.items():
        groups[tuple(verbs)].append(option)
    return {verbs: options for verbs, options in groups.items() if (len(verbs) - 1) * len(options) >= 6}


def cli_page() -> Iterator[str]:
    verbs = {name: load_verb(name) for name in VERBS}
    # A verb with actions, such as `image`, has a parser for each.
    forms = {
        name: {f"{name} {action}": each for action, each in parser.verbs.items()} or {name: parser}
        for name, (_, parser) in verbs.items()
    }
    shared = shared_options({words: parser for each in forms.values() for words, parser in each.items()})
    # One that is alone in its group, such as `--json`, is explained once and only named by each verb.
    titles = {users: f"Options of {', '.join(users)}" for users, options in shared.items() if len(options) > 1}
    lone = [options[0] for options in shared.values() if len(options) == 1]
    yield "# CLI reference"
    yield (
        "Every verb of `capsule`, as `capsule VERB --help` describes it. [Using the CLI](command-line.md) has the\n"
        "forms of values, the exit statuses and how the daemon is found."
    )
    yield " · ".join(f"[{name}]({anchor(name)})" for name in verbs)
    yield table(("Wherever it appears", "Meaning"), lone)
    for name, (verb, top) in verbs.items():
        yield f"## {name}"
        yield top.description
        for words, parser in forms[name].items():
            options = arguments_of(parser)
            groups = [users for users in titles if words in users]
            elsewhere = {*lone, *(option for users in groups for option in shared[users])}
            more = [option[0] for option in options if option in lone and option[0].startswith("`-")]
            more += [f"[{listing(map(long_flag, shared[users]))}]({anchor(titles[users])})" for users in groups]
            summary = "" if parser is top else f": {parser.description}."
            yield usage(words, parser) + summary + (f"<br>\nShared options: {', '.join(more)}" if more else "")
            yield table(("Argument", "Meaning"), [option for option in options if option not in elsewhere])
        yield "\n".join(["```sh", *(f"capsule {line}" for line in verb.examples), "```"])
    for users, title in titles.items():
        yield f"## {title}"
        yield table(("Option", "Meaning"), shared[users])


def pages() -> dict[str, str]:
    """Return the text of each page, by its file's name."""
    parts = {"protocol.md": protocol_page(), "client.md": client_page(), "cli.md": cli_page()}
    return {name: "\n\n".join(filter(None, [NOTICE, *each])) + "\n" for name, each in parts.items()}


if __name__ == "__main__":
    for file_name, page_text in pages().items():
        Path(__file__).with_name(file_name).write_text(page_text, encoding="utf-8")
    for file_name, schema_text in documents().items():
        Path(__file__).parents[2].joinpath("schemas", file_name).write_text(schema_text, encoding="utf-8")
