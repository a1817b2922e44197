"""The entry point: picks the verb, and turns bad input into a few lines and exit code 2."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from runner.cli import one_blas_thread
from runner.cli.verbs import VERBS
from runner.core.errors import BadInput, suggest

_HYDRA_FLAGS = {"--cfg", "-c", "--info", "-i", "--hydra-help"}


def dispatch(argv: Sequence[str]) -> int:
    """Each branch imports only what it needs, so that help and refusals come at once."""
    first = argv[0] if argv else "="
    if "=" not in first and not first.startswith(("-", "~")) and first != "help":
        if first not in VERBS:
            raise BadInput(f"{first[:80]} is not a verb, and a setting is written key=value. {suggest(first, VERBS)}")
        return int(importlib.import_module(f"runner.cli.verbs.{VERBS[first].module or first}").main(list(argv[1:])))
    if first == "help" or {"--help", "-h", "--version"} & set(argv):
        from runner.cli.help import help_text, version_text

        print(version_text() if "--version" in argv else help_text())
        return 0
    if first in ("--shell-completion", "-sc"):
        from runner.cli.completion import main as complete

        return complete(argv[1:])
    if _HYDRA_FLAGS & {argument.partition("=")[0] for argument in argv}:
        from runner.cli.inspect import inspect

        return inspect(argv)
    from runner.cli.run import run

    return run(argv)


def main() -> int:
    # Imports and sweeps make many objects and little garbage; collecting as often as usual costs a tenth of the time.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    one_blas_thread.when_numpy_loads()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a login node's locale may well be ASCII
        sys.stdout.reconfigure(errors="replace")
    try:
        return dispatch(sys.argv[1:])
    except BadInput as error:
        from runner.core.secrets import scrub  # late: --help needs none of its patterns

        print(f"error: {scrub(str(error), typed=True)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"error: {error}. Finished results are safe; once this is mended, `resume` goes on.", file=sys.stderr)
        return 1
