"""submitit's Slurm executor, for jobs that read their work from JSON."""

import contextlib
import io
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import DelayedSubmission, FailedJobError, FailedSubmissionError
from submitit.helpers import CommandFunction

from runner.launch.slurm.commands import SlurmError, complaint, meddling_variables


class CommandExecutor(submitit.SlurmExecutor):
    """It submits a command as it is, where submitit would pickle a call. The methods are its hooks for plugins."""

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def script(self, command: Sequence[str]) -> str:
        return self._make_submission_file_text(shlex.join(command), "")

    def _internal_process_submissions(self, delayed_submissions: list[DelayedSubmission]) -> list[submitit.Job[Any]]:
        calls: list[Any] = [delayed.function for delayed in delayed_submissions]
        return [self._submit_command(shlex.join(call.command)) for call in calls]

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        text = super()._make_submission_file_text(command, uid)
        if "signal" in self.parameters["additional_parameters"]:
            return text
        return re.sub(r"#SBATCH --signal=.*\n", "", text, count=1)  # submitit's warning is for jobs that checkpoint

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        unset = [f"--unset={name}" for name in meddling_variables(submission_file_path.read_text())]
        return ["env", *unset, *super()._make_submission_command(submission_file_path)]


@contextlib.contextmanager
def _executor(parameters: Mapping[str, Any]) -> Iterator[CommandExecutor]:
    """In a scratch folder, since submitit reads a %j in its folder's name and needs symbolic links there."""
    with tempfile.TemporaryDirectory(prefix="meshrunner-") as scratch:
        executor = CommandExecutor(scratch)
        executor.update_parameters(**parameters)
        yield executor


def batch_script(parameters: Mapping[str, Any], command: Sequence[str]) -> str:
    with _executor(parameters) as executor:
        return executor.script(command)


def submit(parameters: Mapping[str, Any], command: Sequence[str], lock: int) -> str:
    """The id of the new array."""
    with _executor(parameters) as executor, submitting(lock):
        return str(executor.submit(CommandFunction(list(command))).job_id)


@contextlib.contextmanager
def submitting(lock: int) -> Iterator[None]:
    """Around a call of submitit's that runs sbatch. A refusal comes out as SlurmError, and is not printed.

    sbatch holds `lock` until it ends, even if this process is killed, so no other command can submit the same points
    meanwhile. It gets it as its standard input, the only descriptor that submitit passes on.
    """
    standard_input = os.dup(0)
    os.dup2(lock, 0)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except (FailedJobError, FailedSubmissionError) as error:
        raise SlurmError(complaint("sbatch", str(error)) or "sbatch failed and did not say why") from None
    finally:
        os.dup2(standard_input, 0)
        os.close(standard_input)
