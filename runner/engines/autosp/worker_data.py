"""Random sequences that depend on the seed and their number in the global batch alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.autosp.worker_loss import NO_LABEL
from runner.engines.autosp.worker_weights import generator

PALETTE_PATCHES = 256
"""An image is a mosaic of this many random patches, so a whole step's images take next to no memory."""


@dataclass(frozen=True)
class MicroBatch:
    """One sequence; or, with a leading dimension, a rank's share of a micro-batch."""

    tokens: Tensor
    labels: Tensor
    """The next token at each position, where that is text."""
    patches: Tensor
    """The images' patches, in the order that transformers takes them, as rows of the palette."""


def visual_mask(job: AutoSpJob) -> Tensor:
    """True at a sequence's visual tokens. The images come first."""
    mask = torch.zeros(job.seq_len, dtype=torch.bool)
    start = 0
    for rows, columns in job.image_grids:
        mask[start : start + rows * columns] = True
        start += rows * columns + job.image_gap
    return mask


def palette(job: AutoSpJob, patch_values: int) -> Tensor:
    return torch.randn(PALETTE_PATCHES, patch_values, generator=generator(job.seed, "palette"))


def draw_sample(job: AutoSpJob, config: PreTrainedConfig, number: int, patches: int) -> MicroBatch:
    random = generator(job.seed, f"sequence {number}")
    tokens = torch.randint(config.get_text_config().vocab_size, (job.seq_len,), generator=random)
    labels = torch.cat([tokens.masked_fill(visual_mask(job), NO_LABEL)[1:], torch.tensor([NO_LABEL])])
    return MicroBatch(tokens, labels, torch.randint(PALETTE_PATCHES, (patches,), generator=random))
