"""Fills in a command's placeholders, and becomes that command. Standard library only."""

import os
import re
import sys
from collections.abc import Mapping

from runner.engines.worker_protocol import Worker

PLACEHOLDER = re.compile(r"\{\{([a-z_][\w.]*)\}\}|\{([a-z_][\w.]*)\}")
"""`{tp}`; or `{{tp}}`, which stands for that text. Other braces, such as JSON's, are only text."""
OF_THE_PROCESS = ("rank", "local_rank", "world_size", "master_addr", "master_port")
"""Each is the variable of that name in capitals."""
OF_THE_NODE = ("node_rank", "nodes", "gpus_per_node")


def filled(word: str, values: Mapping[str, object]) -> str:
    return PLACEHOLDER.sub(lambda match: str(values[match[2]]) if match[2] else f"{{{match[1]}}}", word)


def _place(worker: Worker) -> dict[str, object]:
    processes_here = int(os.environ["LOCAL_WORLD_SIZE"]) if worker.spec["engine"]["per"] == "rank" else 1
    nodes = worker.world_size // processes_here
    node = (worker.rank // processes_here, nodes, worker.spec["gpus"] // nodes)
    return {name: os.environ[name.upper()] for name in OF_THE_PROCESS} | dict(zip(OF_THE_NODE, node, strict=True))


def main() -> None:
    worker = Worker()
    values = worker.job["values"] | _place(worker)
    argv = [filled(word, values) for word in worker.spec["engine"]["argv"]]
    try:
        os.chdir(worker.spec["engine"]["cwd"])
        os.execvp(argv[0], argv)
    except OSError as error:
        advice = "Check engine.argv and engine.cwd; a Python script starts with {python}"
        worker.emit("failure", status="crashed", message=f"{argv[0]} cannot be started: {error.strerror}. {advice}")
        sys.exit(127)


if __name__ == "__main__":
    main()
