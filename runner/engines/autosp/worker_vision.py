"""The vision towers, run on a rank's share of the patches. Every layer is transformers' own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

from runner.engines.autosp.worker_attention import Ulysses, attend_through
from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.autosp.worker_ranks import Place
from runner.engines.autosp.worker_route import Route
from runner.engines.autosp.worker_segments import Segments


class ShardedTower(Protocol):
    patches: int
    """In a sequence's images."""
    patch_values: int
    own_patches: Tensor
    """Which of a sequence's patches each of this rank's rows holds."""
    token_rows: Tensor
    """Where each visual token comes out, counting the ranks' outputs end to end."""
    token_share: int
    """Rows in one rank's output."""

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [batch, rows, patch_values] to [batch, token_share, the decoder's width]."""


def patch_grids(job: AutoSpJob, merge: int) -> Tensor:
    """Qwen's `grid_thw`: each image's frames, and its rows and columns of patches."""
    return torch.tensor([[1, rows * merge, columns * merge] for rows, columns in job.image_grids])


def _within(job: AutoSpJob, place: Place, heads: int, rows: int, lengths: Sequence[int]) -> Ulysses:
    return Ulysses(place, heads, heads, rows, Segments(lengths, job.micro_batch, causal=False, device=place.device))


class QwenTower:
    """Qwen2-VL and Qwen2.5-VL. Patches are dealt in the groups that merge into a token."""

    def __init__(self, model: PreTrainedModel, job: AutoSpJob, place: Place) -> None:
        self._visual = visual = model.model.visual
        config = visual.config
        group = config.spatial_merge_size**2
        grids = patch_grids(job, config.spatial_merge_size)
        images = grids.prod(1).tolist()
        self.patches = sum(images)
        self.patch_values = config.in_channels * config.temporal_patch_size * config.patch_size**2
        rows = place.share(self.patches, group)
        within = partial(_within, job, place, config.num_heads, rows)

        attend_through(within(images), visual.blocks)
        token_order = torch.arange(self.patches // group)
        if hasattr(config, "window_size"):
            token_order, edges = get_vision_window_index(
                grids, config.spatial_merge_size, config.window_size, config.patch_size
            )
            windowed = [block for at, block in enumerate(visual.blocks) if at not in config.fullatt_block_indexes]
            attend_through(within(edges.diff().tolist()), nn.ModuleList(windowed))

        self.own_patches = place.shard((token_order[:, None] * group + torch.arange(group)).flatten(), group)
        self.token_rows, self.token_share = token_order.argsort(), rows // group
        positions = get_vision_position_ids(grids, config.spatial_merge_size)[self.own_patches]
        tables = visual.rotary_emb(torch.empty(0), positions.repeat(job.micro_batch, 1))
        self._rotation = tuple(table.to(place.device) for table in tables)

    def __call__(self, pixels: Tensor) -> Tensor:
        hidden = self._visual.patch_embed(pixels.flatten(0, 1))
        for block in self._visual.blocks:
            # Ulysses knows where the images end. With no `max_seqlen`, transformers would look for it in `cu_seqlens`.
            hidden = block(hidden, cu_seqlens=None, max_seqlen=len(hidden), position_embeddings=self._rotation)
        return self._visual.merger(hidden).unflatten(0, (len(pixels), self.token_share))


class InternTower:
    """InternVL. A tile is a class token and its patches, so patches are regrouped into tokens after the last layer."""

    def __init__(self, model: PreTrainedModel, job: AutoSpJob, place: Place) -> None:
        self._tower, self._projector = model.model.vision_tower, model.model.multi_modal_projector
        embeddings, config = self._tower.embeddings, self._tower.config
        tiles, tile_patches = len(job.image_grids), embeddings.patch_embeddings.num_patches
        self.patches = tiles * tile_patches
        self.patch_values = config.num_channels * config.patch_size[0] * config.patch_size[1]
        all_rows = torch.arange(tiles * (1 + tile_patches))
        rows, heads = place.share(len(all_rows)), config.num_attention_heads
        attend_through(_within(job, place, heads, rows, [1 + tile_patches] * tiles), self._tower)

        own_rows = place.shard(all_rows)
        tile, position = own_rows // (1 + tile_patches), own_rows % (1 + tile_patches)
        self.own_patches = tile * tile_patches + (position - 1).clamp(min=0)
        # In place of its forward, because ZeRO 3 gathers a module's weights only for a call of that module.
        embeddings.forward = partial(_embed_rows, embeddings, position.to(place.device))

        patch_rows = all_rows.view(tiles, -1)[:, 1:].reshape(tiles, *embeddings.patch_embeddings.patch_shape, 1)
        groups = model.model.pixel_shuffle(patch_rows, model.config.downsample_ratio).flatten(0, 2)
        self.token_rows, self.token_share = torch.arange(len(groups)), place.share(len(groups))
        self._grouped_rows = self.token_share * groups.shape[1]
        self._regroup = Route(place, groups.flatten(), rows, torch.arange(groups.numel()), self._grouped_rows)

    def __call__(self, pixels: Tensor) -> Tensor:
        hidden = self._tower(pixels).last_hidden_state
        grouped = self._regroup(hidden, hidden.new_zeros(len(hidden), self._grouped_rows, hidden.shape[2]))
        return self._projector(grouped.view(len(hidden), self.token_share, -1))


def _embed_rows(embeddings: nn.Module, positions: Tensor, pixels: Tensor, **_: object) -> Tensor:
    """InternViT's embeddings, for rows at any positions of their tiles. Position 0 is the class token."""
    patches = embeddings.patch_embeddings(
        pixels.view(-1, embeddings.patch_embeddings.num_channels, *embeddings.patch_size)
    )
    hidden = torch.where(positions[:, None] == 0, embeddings.cls_token, patches.reshape(*pixels.shape[:2], -1))
    if embeddings.position_embeddings is None:
        return hidden
    return hidden + embeddings.position_embeddings.index_select(1, positions)


TOWERS: dict[str, Callable[[PreTrainedModel, AutoSpJob, Place], ShardedTower]] = {
    "qwen2_vl": QwenTower,
    "qwen2_5_vl": QwenTower,
    "internvl": InternTower,
}
