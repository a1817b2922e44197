"""A transformers model that takes one rank's share of each sequence, and gives that share's part of the loss."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from runner.engines.autosp.worker_attention import Ulysses, attend_through
from runner.engines.autosp.worker_data import MicroBatch, draw_sample, palette, visual_mask
from runner.engines.autosp.worker_job import AutoSpJob
from runner.engines.autosp.worker_loss import NO_LABEL, LossHead
from runner.engines.autosp.worker_ranks import Place
from runner.engines.autosp.worker_route import Route
from runner.engines.autosp.worker_segments import Segments
from runner.engines.autosp.worker_vision import TOWERS, patch_grids
from runner.engines.autosp.worker_weights import DTYPES, describe_model


class ShardedModel(nn.Module):
    """Its weights are on the meta device until `fill_weights(model.whole, ...)`. It needs no DeepSpeed engine.

    All sequences have their images in the same places, so all that depends on those is settled here, on the host.
    The mean of the ranks' losses is the micro-batch's loss, and the mean of their gradients is its gradient. So to
    DeepSpeed all sp x dp ranks are data-parallel alike, and no ZeRO stage needs to know of sp.
    """

    def __init__(self, job: AutoSpJob, place: Place) -> None:
        super().__init__()
        self.whole = describe_model(job.config)
        self._job, self._place = job, place
        visual = visual_mask(job)
        rows = place.share(job.seq_len)

        decoder = self.whole.get_decoder()
        heads = decoder.config.num_attention_heads
        kv_heads = getattr(decoder.config, "num_key_value_heads", heads)
        whole_sequence = Segments([job.seq_len], job.micro_batch, causal=True, device=place.device)
        attend_through(Ulysses(place, heads, kv_heads, rows, whole_sequence), decoder)
        self._positions = place.shard(torch.arange(job.seq_len)[None]).to(place.device)
        if hasattr(decoder, "rotary_emb"):
            decoder.rotary_emb = _Rotation(decoder.rotary_emb, self._rotary_positions(visual), job, place)

        self._tower = TOWERS[self.whole.config.model_type](self.whole, job, place) if job.image_grids else None
        if self._tower:
            self._palette = palette(job, self._tower.patch_values).to(place.device, DTYPES[job.precision])
            self._deliver = Route(place, self._tower.token_rows, self._tower.token_share, visual.nonzero()[:, 0], rows)

        labels = job.micro_batch * int((~visual[1:]).sum())
        self.whole.lm_head = LossHead(self.whole.lm_head.weight, job.loss_tile, label_weight=place.sp / labels)
        for layer in self.whole.modules():
            if job.recompute and isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def _rotary_positions(self, visual: Tensor) -> Tensor:
        if not (self._job.image_grids and hasattr(self.whole.base_model, "get_rope_index")):
            return torch.arange(len(visual))[None]
        kinds = visual[None].long()
        grids = patch_grids(self._job, self.whole.config.vision_config.spatial_merge_size)
        return self.whole.base_model.get_rope_index(kinds, mm_token_type_ids=kinds, image_grid_thw=grids)[0]

    def micro_batches(self) -> list[MicroBatch]:
        """This rank's share of a step's data, on its device."""
        job, place = self._job, self._place
        numbers = torch.arange(job.global_batch).view(job.accumulation, job.dp, job.micro_batch)[:, place.dp_rank]
        batches = []
        for batch in numbers.tolist():
            parts = zip(*map(self._own_share, batch), strict=True)
            batches.append(MicroBatch(*(torch.stack(part).to(place.device) for part in parts)))
        return batches

    def _own_share(self, number: int) -> tuple[Tensor, Tensor, Tensor]:
        sample = draw_sample(self._job, self.whole.config, number, self._tower.patches if self._tower else 0)
        patches = sample.patches[self._tower.own_patches] if self._tower else sample.patches
        return self._place.shard(sample.tokens), self._place.shard(sample.labels, padding=NO_LABEL), patches

    def forward(self, tokens: Tensor, labels: Tensor, patches: Tensor, loss_gradient: float = 1.0) -> Tensor:
        """Takes the fields of a micro-batch. `loss_gradient` is the gradient that backward will start from."""
        hidden = self.whole.get_input_embeddings()(tokens)
        if self._tower:
            hidden = self._deliver(self._tower(self._palette[patches]), hidden)
        decoded = self.whole.get_decoder()(inputs_embeds=hidden, position_ids=self._positions, use_cache=False)
        return self.whole.lm_head(decoded.last_hidden_state, labels, loss_gradient)


class _Rotation(nn.Module):
    """Stands in for a decoder's rotary embedding, with the cosines and sines of this rank's positions."""

    def __init__(self, rotary: nn.Module, positions: Tensor, job: AutoSpJob, place: Place) -> None:
        super().__init__()
        # Dynamic and long RoPE choose their frequencies by the highest position, which only one rank holds.
        local_positions = torch.cat([place.shard(positions), positions.amax(-1, keepdim=True)], -1)
        tables = rotary(torch.empty(0, dtype=DTYPES[job.precision]), local_positions)
        self._tables = tuple(table[:, :-1].to(place.device) for table in tables)

    def forward(self, *_: object, **__: object) -> tuple[Tensor, ...]:
        return self._tables
