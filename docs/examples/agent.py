"""An agent works on a copy of a repository, and its owner reviews the changes and takes them.

Usage: python agent.py FOLDER. The folder has `calc.py`, with a fault, and `test_calc.py`.
"""

import sys
import urllib.request

from capsule_client import Client, Mount

mount = Mount("repository", host_path=sys.argv[1], mode="overlay", target="/src")
with (
    Client() as client,
    client.start(mounts=[mount], directory="/src", variables={"PYTHONDONTWRITEBYTECODE": "1"}) as capsule,
):
    # To install from an index here, start with network=Network("allowlist", [...its hosts...]).
    capsule.run("python3 -m venv --without-pip ~/venv && . ~/venv/bin/activate", shell="agent", check=True)
    print("before:", capsule.run("python -m unittest", shell="agent").exit_code)
    capsule.write_file("calc.py", capsule.read_file("calc.py").replace(b"a - b", b"a + b"))
    print("after:", capsule.run("python -m unittest", shell="agent").exit_code)

    capsule.spawn("python3 -um http.server 8000").expect("Serving")
    address = capsule.forward_port(8000)
    with urllib.request.urlopen(f"http://{address.host}:{address.port}/calc.py") as answer:
        print("served:", b"a + b" in answer.read())

    print("changes:", *(f"{each.change} {each.path}" for each in capsule.diff("/src")))
    capsule.apply_changes("repository")
