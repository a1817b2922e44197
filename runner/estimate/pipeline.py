"""Which layers and parameters each pipeline stage holds."""

from typing import NamedTuple

from runner.estimate.shape import Shape, Tower
from runner.estimate.values import Values, any_, ceil, maximum, minimum, where


class Stage(NamedTuple):
    position: Values
    """Stages before it."""
    copies: Values
    """How many stages it stands for; 0 in a layout that has none such."""
    dense_layers: Values
    moe_layers: Values
    first: Values
    """It has the embedding and the vision tower."""
    last: Values
    """It has the head."""

    @property
    def layers(self) -> Values:
        return self.dense_layers + self.moe_layers


def stages(shape: Shape, pp: Values) -> list[Stage]:
    """The first, the fullest of those between, and the last.

    Where the layers do not divide, the last stage and then the first hold one fewer, as they have more else to do.
    """
    dense = shape.layers - shape.moe_layers
    if not any_(pp > 1):
        return [Stage(0.0, 1.0, dense, shape.moe_layers, 1.0, 1.0)]
    most = ceil(shape.layers / pp)
    spare = most * pp - shape.layers
    first, last = most - (spare >= 2), most - (spare >= 1)
    between = maximum(pp - 2, 0.0)
    # Those between hold the rest, and the fullest stands for them all.
    middle = ceil((shape.layers - first - last) / maximum(between, 1.0)) * (between > 0)
    first_dense = minimum(dense, first)
    middle_dense = where(shape.moe_layers, 0.0, middle)
    last_dense = maximum(last - shape.moe_layers, 0.0)
    return [
        Stage(0.0, 1.0, first_dense, first - first_dense, 1.0, 1.0 * (pp == 1)),
        Stage(1.0, between, middle_dense, middle - middle_dense, 0.0, 0.0),
        Stage(pp - 1, 1.0 * (pp > 1), last_dense, last - last_dense, 0.0, 1.0),
    ]


class StageParameters(NamedTuple):
    """Parameters on one rank."""

    blocks: Values
    """Of the layers, but for routed experts."""
    experts: Values
    ends: Values
    """Of embedding, head and vision tower."""

    @property
    def total(self) -> Values:
        return self.blocks + self.experts + self.ends


class BlockParameters(NamedTuple):
    """Parameters of each piece of the model on one rank."""

    dense_layer: Values
    moe_layer: Values
    experts: Values
    front: Values
    head: Values
    tied_embeddings: Values

    def held_by(self, stage: Stage) -> StageParameters:
        blocks = stage.dense_layers * self.dense_layer + stage.moe_layers * self.moe_layer
        # A last stage that is not also the first keeps its own copy of a tied embedding.
        ends = stage.first * self.front + stage.last * (1 - stage.first * self.tied_embeddings) * self.head
        return StageParameters(blocks, stage.moe_layers * self.experts, ends)


def parts(shape: Shape, tower: Tower, tp: Values, expert_ranks: Values) -> BlockParameters:
    # Latent projections are whole on every rank, and so is a KV head that several ranks need.
    latent = shape.hidden * (shape.kv_lora_rank + shape.q_lora_rank + shape.rope_head_dim)
    copied = maximum(1 - shape.kv_heads / tp, 0.0) * (shape.hidden * (shape.head_dim + shape.v_head_dim))
    attention = (shape.attention_parameters - latent) / tp + latent + copied + shape.norm_parameters
    return BlockParameters(
        dense_layer=attention + shape.mlp_parameters / tp,
        moe_layer=attention + shape.router_parameters + shape.shared_expert_parameters / tp,
        experts=shape.expert_parameters / expert_ranks,
        front=(shape.embedding_parameters + tower.parameters) / tp,
        head=shape.vocab * shape.hidden / tp,
        tied_embeddings=shape.tied_embeddings,
    )
