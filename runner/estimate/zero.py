"""What each stage of ZeRO shards and sends (Rajbhandari et al. 2020, figure 1 and section 7)."""

from typing import NamedTuple

import numpy as np

from runner.estimate.values import Values


class ZeroStage(NamedTuple):
    """A gather moves weights and a scatter is a reduce-scatter of gradients. An all-reduce sends as much as both."""

    shards_optimizer: Values
    shards_gradients: Values
    shards_weights: Values
    micro_batch_gathers: Values
    micro_batch_scatters: Values
    step_gathers: Values
    step_scatters: Values
    step_all_reduces: Values
    by_layer: Values
    """Whether each layer has collectives of its own, in place of buckets."""


# fmt: off
ZERO = (
    #         shards:                        each micro-batch:  once a step:
    #         optimizer gradients weights    gathers scatters   gathers scatters all-reduces   by layer
    ZeroStage(0,        0,        0,         0,      0,         0,      0,       1,            0),
    ZeroStage(1,        0,        0,         0,      0,         1,      1,       0,            0),
    ZeroStage(1,        1,        0,         0,      1,         1,      0,       0,            0),
    ZeroStage(1,        1,        1,         2,      1,         0,      0,       0,            1),
)
# fmt: on
FSDP = (
    ZERO[0]._replace(by_layer=1),
    ZERO[1]._replace(by_layer=1),
    ZERO[2]._replace(by_layer=1, micro_batch_gathers=1, step_gathers=0),
    ZERO[3],
)
"""PyTorch's (Zhao et al. 2023). Its stage 2 frees the weights after each backward pass."""
_STAGES = (*ZERO, *FSDP)
_COLUMNS = np.array(_STAGES, float).T.copy()


def zero_stage(zero: Values, fsdp: Values) -> ZeroStage:
    row = zero + len(ZERO) * fsdp
    if type(row) is np.ndarray:
        return ZeroStage(*_COLUMNS.take(row.astype(np.intp), axis=1))
    return _STAGES[int(row)]
