"""A copy of the package with a few edits, to show how few a new knob, block or metric needs."""

import os
import shutil
import subprocess
import sys

from commands import ROOT


class EditedCopy:
    def __init__(self, folder):
        self.folder = folder
        for name in ("runner", "conf", "plugins", "scripts"):
            shutil.copytree(ROOT / name, folder / name)

    def insert(self, path, text, *, before):
        source = (self.folder / path).read_text()
        assert source.count(before) == 1
        (self.folder / path).write_text(source.replace(before, text + before))

    def run(self, script):
        """Runs Python code that imports the copy, in the copy's folder. Gives what it printed."""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join((str(self.folder), str(self.folder / "plugins")))}
        ran = subprocess.run(
            [sys.executable, "-c", script], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout
