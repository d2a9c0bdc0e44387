"""The ways to write one image's name."""

import re

HUB = "docker.io/"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:[\w.-]+(?::[0-9]+)?/)?{_COMPONENT}(?:/{_COMPONENT})*(?::\w[\w.-]*)?(?:@sha256:[0-9a-f]{{64}})?"
)


def is_reference(name: str) -> bool:
    """Say whether a registry could have an image of this name."""
    return len(name) < 256 and bool(_REFERENCE.fullmatch(name))


def long_form(name: str) -> str:
    """Write a name with its registry, and with its tag or digest."""
    name = re.sub(r"^(index|registry-1)\.docker\.io/", HUB, name)
    first, slash, _ = name.partition("/")
    if not (slash and (first == "localhost" or re.search(r"[.:]", first))):
        name = HUB + name
    if name.startswith(HUB) and name.count("/") == 1:
        name = f"{HUB}library/{name.removeprefix(HUB)}"
    return name if re.search(r"[:@]", name.rpartition("/")[2]) else f"{name}:latest"


def spellings(name: str) -> list[str]:
    """List the names that mean the same image as this one, which comes first."""
    full = long_form(name)
    short = full.removeprefix(HUB)
    forms = [full, short, full.replace(f"{HUB}library/", HUB), short.removeprefix("library/")]
    forms += [form.removesuffix(":latest") for form in forms]
    return list(dict.fromkeys([name, *(form for form in forms if long_form(form) == full)]))
