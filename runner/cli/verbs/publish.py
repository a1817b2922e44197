"""`publish DIR`"""

from pathlib import Path

from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.reporting.folder import open_folder
from runner.tracking.options import remembered
from runner.tracking.process import publish


def main(argv: list[str]) -> int:
    parser = parser_for("publish")
    parser.add_argument("folder", type=Path, help="a run, sweep or plan")
    parser.add_argument("--project", help="by default the one that tracked it, or WANDB_PROJECT, or meshrunner")
    parser.add_argument("--entity")
    parser.add_argument("--group", help="a new group gets new runs")
    parser.add_argument("--tag", dest="tags", action="append")
    parser.add_argument("--offline", action="store_true", help="write offline runs even where there is a login")
    parser.add_argument(
        "--most-unmeasured", type=int, metavar="N", help="estimated, pruned and invalid points that get a run (100)"
    )
    given = {key: value for key, value in vars(parser.parse_args(argv)).items() if value is not None}
    folder = given.pop("folder")
    open_folder(folder)  # to refuse a wrong folder before anything is written into it
    try:
        return publish(folder, remembered(folder, name="wandb", **given))
    except OSError as error:
        raise BadInput(f"W&B's files go under {folder}, which cannot be written: {error.strerror}.") from None
