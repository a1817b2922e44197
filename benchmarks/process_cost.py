"""What a whole command costs, and the empty Hydra app that start-up is held against."""

import os
import subprocess
import sys
from pathlib import Path

EMPTY_APP = "import hydra\n\n@hydra.main(version_base=None)\ndef main(config): pass\n\nmain()\n"


def empty_app(folder: str) -> list[str]:
    Path(folder, "empty.py").write_text(EMPTY_APP)
    return ["empty.py"]


def cost(arguments: list[str], folder: str, code: int = 0, python: Path | str = sys.executable) -> tuple[float, float]:
    """CPU seconds and peak resident GiB of one Python process, with the children that it waited for."""
    process = subprocess.Popen([python, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != code:
        sys.exit(f"{' '.join(arguments)} did not exit {code}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20
