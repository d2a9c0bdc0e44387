"""`capsule doctor`: check what works on this host."""

from ...blocking import Client
from ...wire.errors import CapsuleError
from ..output import harmless, print_json
from ..parser import Arguments, Parser, Verb


def _try_a_capsule(client: Client) -> str | None:
    """Run a command in a new capsule, and return what went wrong, if anything did."""
    try:
        capsule = client.start(ephemeral=True, ends_with_client=True)
        try:
            capsule.run(["true"], check=True)
        finally:
            capsule.delete()
    except CapsuleError as error:
        return str(error)
    return None


def _doctor(client: Client, arguments: Arguments) -> int:
    info = client.info()
    problem = _try_a_capsule(client)
    if arguments.json:
        print_json({"socket": client.address, "daemon": info, "problem": problem})
        return int(problem is not None)
    print(f"capsuled {info.version} at {client.address}, pid {info.pid}, {'rootless' if info.rootless else 'as root'}")
    print(f"FAIL  sandbox: {harmless(problem)}" if problem else "ok    sandbox")
    for name, present in info.features.items():
        print(f"ok    {name}" if present else f"no    {name}: {info.remedies[name]}")
    return int(problem is not None)


VERB = Verb(Parser.add_json, _doctor, ["doctor"])
