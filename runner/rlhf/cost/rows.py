"""An RLHF iteration from a row of a table, whose `rlhf` cell holds its graph, roles and placement as JSON."""

import json
from typing import Any

from runner.core.errors import BadInput
from runner.core.spec import RLHF_KEYS, RunSpec
from runner.estimate.constants import Calibration
from runner.rlhf.cost.predict import predict_iteration
from runner.tables.csv_files import Row
from runner.tables.runs import run_of

_SIZES = ("global_batch", "input_len", "output_len")


def predict_row(row: Row, calibration: Calibration | None) -> dict[str, Any]:
    try:
        own = {key: json.loads(row["rlhf"])[key] for key in RLHF_KEYS} | {key: int(row[key]) for key in _SIZES}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadInput(f"The row needs {', '.join(_SIZES)}, and rlhf as results.csv has it.") from None
    # The other columns say what they do of a training run.
    length = str(own["input_len"] + own["output_len"])
    trained = run_of({**row, "workload": "train", "seq_len": length, "global_batch": ""}).spec
    spec = RunSpec.parse(dict(trained) | own | {"workload": "rlhf", "seq_len": None})
    if unset := [key for key in RLHF_KEYS if getattr(spec, key) is None]:
        raise BadInput(f"The row's rlhf needs {unset[0]}.")
    return predict_iteration(spec, calibration)
