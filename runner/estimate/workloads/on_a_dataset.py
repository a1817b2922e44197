"""A step over a dataset: the mean step's time, the worst batch's memory, and an epoch."""

import math
from dataclasses import replace

import numpy as np

from runner.core.examples import Epoch
from runner.estimate.layouts import Layouts
from runner.estimate.ragged import Filling, deal, deal_rows
from runner.estimate.setting import Setting
from runner.estimate.step import ShardedStep, shard_step
from runner.estimate.step_time import StepTime
from runner.estimate.values import Values, stack_records
from runner.estimate.zero import zero_stage

_NO_EPOCH = Epoch(*[math.nan] * len(Epoch._fields))


class DatasetStep:
    def __init__(self, setting: Setting, layouts: Layouts) -> None:
        zero, self._layouts, self._setting = zero_stage(layouts.zero, setting.framework), layouts, setting
        in_step = (zero.shards_gradients > 0) | (layouts.ep > layouts.tp * layouts.cp)
        if setting.rows:
            rows = [row.ragged or (row.shape.masks, row.tower) for row in setting.rows]
            self._dealt = deal_rows(rows, layouts, in_step)
        else:
            assert setting.ragged
            self._dealt = deal(setting.ragged, layouts, in_step)

    def worst(self) -> ShardedStep:
        return self._step(self._setting, self._dealt.worst)

    def breakdown(self, setting: Setting) -> dict[str, Values]:
        paces = [(share, StepTime(self._step(setting, filling)).breakdown()) for share, filling in self._dealt.paces]
        return {name: sum(share * parts[name] for share, parts in paces) for name in paces[0][1]}

    def metrics(self, step_s: Values) -> dict[str, Values]:
        """Among unrelated runs, those with no dataset have NaN."""
        setting, layouts = self._setting, self._layouts
        epoch = setting.epoch
        if setting.rows:
            epoch = stack_records([row.epoch or _NO_EPOCH for row in setting.rows])
        assert epoch
        shares = {"padding_share": self._dealt.padding_share, "imbalance_share": self._dealt.imbalance_share}
        figures = epoch.figures(step_s, layouts.global_batch, layouts.gpus) | shares
        if setting.rows:
            even = layouts.global_batch * layouts.seq_len / step_s
            figures["tokens_per_s"] = np.where(np.isnan(epoch.tokens), even, figures["tokens_per_s"])
        return figures

    def _step(self, setting: Setting, filling: Filling) -> ShardedStep:
        documents = filling.pairs * filling.length**2, filling.within
        return shard_step(
            replace(setting, tower=filling.tower), self._layouts.replace(seq_len=filling.length), documents
        )
