"""A step's clock that also tells how long the blocks, the embedding, the head and the optimizer took."""

import gc
import time
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from runner.engines.worker_device import TorchClock
from runner.engines.worker_protocol import Worker


class LayerClock(TorchClock):
    """Marks where each micro-batch enters and leaves the blocks, forward and backward. A step needs two of them.

    What lies between one micro-batch's last mark and the next one's first is the embedding. What the micro-batches
    leave of the step is the optimizer, with the norm, clipping and zeroing of the gradients.
    """

    def __init__(self, worker: Worker, device: torch.device) -> None:
        super().__init__(device)
        self._worker, self._layers = worker, worker.spec["arch"]["layers"]
        self._marks: list[Any] = []
        self._steps = 0

    def start(self) -> None:
        if not self._steps:
            blocks = self._blocks()
            blocks[0].register_forward_pre_hook(lambda _, args, named: self._passing((args, named)), with_kwargs=True)
            blocks[-1].register_forward_hook(lambda _, __, output: self._passing(output))
        self._marks.clear()
        super().start()

    def stop(self) -> tuple[float, float]:
        step_s, slowest_s = super().stop()
        self._steps += 1
        if self._steps > self._worker.spec["warmup"]:
            samples = {name: [seconds] for name, seconds in self._pieces(step_s).items()}
            self._worker.emit("timing", index=0, samples=samples)
        return step_s, slowest_s

    def _blocks(self) -> Any:
        """The largest list of as many modules as the decoder has layers."""
        lists = (item for item in gc.get_objects() if type(item) is nn.ModuleList and len(item) == self._layers)
        return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))

    def _passing(self, values: Any) -> None:
        self._mark()
        hidden = next(value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._mark())

    def _mark(self) -> None:
        if self._events:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def _pieces(self, step_s: float) -> dict[str, float]:
        spans = [
            mark.elapsed_time(later) / 1000 if self._events else later - mark for mark, later in pairwise(self._marks)
        ]
        if self._worker.spec["workload"] != "train":
            first, ends, second = spans
            return {"block": (first + second) / 2 / self._layers, "head": ends}
        forward, head, backward, embedding, next_forward, next_head, next_backward = spans
        return {
            "block": (forward + backward + next_forward + next_backward) / 2 / self._layers,
            "embedding": embedding,
            "head": (head + next_head) / 2,
            "optimizer": step_s - sum(spans) - embedding,
        }
