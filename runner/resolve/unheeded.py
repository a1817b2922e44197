"""What a prediction takes no account of. Each such setting is known not to matter to it, or is refused."""

import re

from runner.core.errors import BadInput
from runner.core.spec import RunSpec

NO_PART_IN_A_PREDICTION = ("iters", "warmup", "budget_s", "time_limit_s", "seed")
"""They say how a run is measured. With them, the command of a run can be estimated as it stands. The seed also
chooses the rows that are counted of a large dataset, and draws the requests of a served load."""
_OF_A_LIBRARY = re.compile(r"(N|R)CCL_|NVTE_|NVSHMEM_|CUDA_|CUBLAS|CUDNN_|HIP_|PYTORCH_|TORCH|VLLM_|DS_|FI_|UCX_")
_CHANGES_NO_WORK = re.compile(r"(^|_)(DEBUG|LOG|LOGGING|TIMEOUT|IFNAME|VISIBLE_DEVICES|CACHE|HOME|PATH|DIR)(_|$)")


def refuse_unmodelled_variables(spec: RunSpec) -> None:
    """For a point that is only predicted. The libraries that do the work read these to choose kernels and links."""
    for name, value in spec.env.items():
        if _OF_A_LIBRARY.match(name) and not _CHANGES_NO_WORK.search(name):
            raise BadInput(
                f"engine={spec.engine.name} does not know what env.{name}={value[:80]} does to a run. "
                "Leave it out, or measure the run with another engine."
            )
