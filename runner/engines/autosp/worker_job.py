"""What the adapter tells the worker. It needs the standard library alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.core.batches import Batches, Document, MicroBatch

PACKAGES = ("torch", "deepspeed", "transformers")


def packages_for(peft: str, optimizer: str | None) -> tuple[str, ...]:
    return (*PACKAGES, *["peft"] * (peft != "none"), *["bitsandbytes"] * (peft == "qlora" or optimizer == "adam_8bit"))


def ranks_that_differ(spec: Mapping[str, Any]) -> list[int]:
    """The first rank has the most heads. ZeRO 1 and 2 cut the weights anywhere, so the last holds other ones."""
    return sorted({0, (spec["gpus"] - 1) * (spec["zero"] in (1, 2))})


@dataclass(frozen=True)
class AutoSpJob:
    """A step of a real model."""

    config: dict[str, Any]
    """The model, as transformers describes it."""
    seq_len: int
    images: list[int]
    """The visual tokens of each image or tile of a sequence, where there is no dataset."""
    image_gap: int
    """Tokens of text between one image and the next."""
    micro_batch: int
    global_batch: int
    sp: int
    dp: int
    zero: int
    recompute: bool
    train: bool
    precision: str
    loss_tile: int
    """Tokens whose logits exist at once; zero for all of a rank's."""
    lr: float
    seed: int
    peft: str = "none"
    lora_rank: int | None = None
    lora_targets: str | None = None
    train_embeddings: bool = False
    freeze_vision: bool = False
    optimizer: str = "adam"
    optimizer_offload: bool = False
    param_offload: bool = False
    activation_offload: bool = False
    tiled_mlp: bool = False
    shard_group: int | None = None
    """None where ZeRO shards over all ranks."""
    dataset: dict[str, Any] | None = None
    """The fields of its `Batches`."""
    idle_image: int = 0
    """Visual tokens that the tower encodes for a micro-batch with no image, because other replicas' may have some."""

    @property
    def accumulation(self) -> int:
        """Micro-batches that a rank runs in a step."""
        return self.global_batch // (self.dp * self.micro_batch)

    @cached_property
    def _batches(self) -> Batches | None:
        return Batches(**self.dataset) if self.dataset else None

    def step(self, number: int | None) -> list[list[MicroBatch]]:
        """Each replica's micro-batches. None is the worst step for memory. With no dataset, all steps are the same."""
        if self._batches is None:
            alike = ((Document(self.seq_len, tuple(self.images)),),) * self.micro_batch
            firsts = range(0, self.global_batch, self.micro_batch)
            return [
                [MicroBatch(self.seq_len, alike, at, False) for at in firsts[rank :: self.dp]]
                for rank in range(self.dp)
            ]
        if number is None:
            return [[self._batches.worst(self.micro_batch)] * self.accumulation] * self.dp
        return self._batches.step(number, self.global_batch, self.dp, self.micro_batch)


@dataclass(frozen=True)
class StockJob:
    """A forward pass of the skeleton that DeepSpeed benchmarks."""

    family: str
    hidden: int
    layers: int
    seq_len: int
    visual_tokens: int
    micro_batch: int
    precision: str
    seed: int
