"""What each stage of ZeRO shards and sends (Rajbhandari et al. 2020, figure 1 and section 7)."""

from typing import NamedTuple

import numpy as np

from runner.estimate.frameworks import Framework
from runner.estimate.values import Values


class ZeroStage(NamedTuple):
    """A gather moves weights, a scatter is a reduce-scatter of gradients, and a sum is an all-reduce of them."""

    shards_optimizer: Values
    shards_gradients: Values
    shards_weights: Values
    micro_batch_gathers: Values
    micro_batch_scatters: Values
    micro_batch_sums: Values
    step_gathers: Values
    step_scatters: Values
    step_sums: Values
    by_layer: Values = 0
    """Whether each layer has collectives of its own, in place of buckets."""
    waits_for_weights: Values = 0
    """Whether the updated weights are gathered inside the optimizer's step, and not beside the next forward pass."""
    waits_for_gradients: Values = 0
    """Whether they are reduced only once the backward pass has ended."""


# fmt: off
ZERO = (
    #         shards:                       each micro-batch:       once a step:
    #         optimizer gradients weights   gathers scatters sums   gathers scatters sums
    ZeroStage(0,        0,        0,        0,      0,       0,     0,      0,       1),
    ZeroStage(1,        0,        0,        0,      0,       0,     1,      1,       0),
    ZeroStage(1,        1,        0,        0,      1,       0,     1,      0,       0),
    ZeroStage(1,        1,        1,        2,      1,       0,     0,      0,       0,      by_layer=1),
)
# fmt: on
FSDP = (
    ZERO[0]._replace(by_layer=1),
    ZERO[1]._replace(by_layer=1),
    ZERO[2]._replace(by_layer=1, micro_batch_gathers=1, step_gathers=0),
    ZERO[3],
)
"""PyTorch's (Zhao et al. 2023). Its stage 2 frees the weights after each backward pass."""
WHOLE_GRADIENTS = (
    ZERO[0]._replace(waits_for_gradients=1),
    ZERO[1]._replace(step_scatters=0, step_sums=1, waits_for_weights=1),
    ZERO[2]._replace(micro_batch_scatters=0, micro_batch_sums=1, waits_for_weights=1),
    ZERO[3],
)
"""DeepSpeed's: `allreduce_gradients` in runtime/engine.py, and `average_tensor` and `step` in zero/stage_1_and_2.py."""
_STAGES = (*ZERO, *WHOLE_GRADIENTS, *FSDP, *FSDP)
_COLUMNS = np.array(_STAGES, float).T.copy()


def zero_stage(zero: Values, framework: Framework) -> ZeroStage:
    row = zero + len(ZERO) * (framework.sums_whole_gradients + 2 * framework.fsdp)
    if type(row) is np.ndarray:
        return ZeroStage(*_COLUMNS.take(row.astype(np.intp), axis=1))
    return _STAGES[int(row)]
