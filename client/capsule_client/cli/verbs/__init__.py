"""The verbs of `capsule`. Each has a module here that defines `VERB`, and a line in `VERBS`."""

import importlib

from ..parser import Parser, Verb

# For each verb, in the order of the help: its module, and what it does.
VERBS = {
    "here": ("here", "run a command on this project with your own tools, and keep its changes for review"),
    "run": ("run", "run one command in a new capsule, which is then removed"),
    "start": ("start", "start a capsule and print its id"),
    "exec": ("exec", "run a command in a capsule"),
    "shell": ("shell", "open a shell in a capsule"),
    "python": ("python", "run Python code in a capsule's interpreter, which keeps its state"),
    "ls": ("ls", "list capsules"),
    "inspect": ("inspect", "print a capsule as JSON"),
    "pause": ("pause", "hold capsules' processes still"),
    "resume": ("resume", "let paused capsules go on, or start ended ones again"),
    "wait": ("wait", "wait until capsules have ended, and exit as the worst did"),
    "stop": ("stop", "end capsules, keeping their records and files"),
    "rm": ("rm", "end capsules and remove all that they left"),
    "prune": ("prune", "remove the capsules that have ended, unless they hold unapplied work"),
    "events": ("events", "follow what happens to capsules and commands"),
    "history": ("history", "list a capsule's commands"),
    "logs": ("logs", "print a command's output"),
    "cancel": ("cancel", "stop commands and all that they started"),
    "audit": ("audit", "list who ran what in a capsule"),
    "cp": ("cp", "copy files into or out of a capsule"),
    "diff": ("diff", "list what a capsule has changed"),
    "apply": ("apply", "write an overlay mount's changes to its host folder"),
    "sync": ("sync", "bring the host's later changes into a capsule's overlays"),
    "trust": ("trust", "accept what this project's capsule.toml asks for"),
    "install": ("install", "install packages in a capsule"),
    "user": ("user", "add or remove a capsule's users"),
    "mount": ("mount", "mount a host folder or a volume in a capsule"),
    "unmount": ("unmount", "unmount it"),
    "network": ("network", "set what a capsule may reach"),
    "net": ("net", "make, list or delete private networks"),
    "port": ("port", "reach a capsule's port from the host, or list those that are forwarded"),
    "secret": ("secret", "store secrets and mount them"),
    "volume": ("volume", "list or delete volumes"),
    "build": ("build", "build an image from a Dockerfile"),
    "compose": ("compose", "run the services of a compose file"),
    "docker-api": ("docker_api", "serve Docker's API, for tools that speak only that"),
    "image": ("image", "pull, import, list, export or delete images"),
    "checkpoint": ("checkpoint", "record, list or delete a capsule's checkpoints"),
    "restore": ("restore", "bring a capsule back to a checkpoint"),
    "snapshot": ("snapshot", "make an image of a capsule's files"),
    "fork": ("fork", "start copies of a capsule and print their ids"),
    "ps": ("ps", "list capsules' processes"),
    "df": ("df", "show what your capsules, images and volumes take on the disk"),
    "stats": ("stats", "show what capsules are using"),
    "top": ("top", "watch what capsules are using"),
    "metrics": ("metrics", "print the daemon's figures for Prometheus"),
    "mcp": ("mcp", "serve a capsule to a model, over MCP on standard input and output"),
    "dial-stdio": ("dial_stdio", "connect standard input and output to the daemon, for ssh://"),
    "completion": ("completion", "print a script that completes verbs, options and capsules' names"),
    "doctor": ("doctor", "check what works on this host"),
}


def load_verb(name: str) -> tuple[Verb, Parser]:
    """Import a verb's module, and return the verb and its parser. No other verb is imported unless it needs one."""
    module, summary = VERBS[name]
    verb: Verb = importlib.import_module(f".{module}", __name__).VERB
    examples = "".join(f"\n  capsule {line}" for line in verb.examples)
    parser = Parser(
        prog=f"capsule {name}", description=f"{summary[0].upper()}{summary[1:]}.", epilog=f"examples:{examples}"
    )
    verb.declare(parser)
    return verb, parser
