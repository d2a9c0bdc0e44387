"""Docker's API through docker-py, beside podman's service."""

import subprocess

from .builds import base_root
from .harness import BIN, Row, benchmark, medians
from .peers import podman_service


@benchmark
def docker_api(bench):
    import docker

    def life(engine):
        container = engine.containers.create("base", "sleep 600")
        container.start()
        container.stop(timeout=0)
        container.remove()

    archive, path = base_root(bench), bench.scratch() / "docker.sock"
    bench.client.import_image("base", archive)
    argv = [BIN / "capsule", "-H", bench.socket, "docker-api", "--listen", path]
    with podman_service(bench, archive) as variables, subprocess.Popen(argv, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            engines = {
                "ours": docker.DockerClient(f"unix://{path}"),
                "peer": docker.DockerClient(variables["DOCKER_HOST"]),
            }
            boxes = {name: each.containers.run("base", "sleep 600", detach=True) for name, each in engines.items()}
            times = medians({name: lambda box=box: box.exec_run("true") for name, box in boxes.items()}, 5, 5)
            yield Row("An exec through docker-py", times["ours"], "podman's service", times["peer"], most=0.1)
            times = medians({name: lambda each=each: life(each) for name, each in engines.items()}, 5, 3)
            yield Row("Create, start, stop and remove", times["ours"], "podman's service", times["peer"], most=0.2)
        finally:
            server.terminate()
