"""One entry of a queue: its request, process, output and outcome."""
