"""A stack of transformer blocks as plain numbers: a decoder, or a vision tower with the images that it encodes."""

from collections import Counter
from dataclasses import dataclass, field

from runner.core.images import image_tokens, window_pairs
from runner.core.model import Model, Vision
from runner.core.parameters import count, weights

NO_WINDOW = 2.0**40


@dataclass(frozen=True)
class Shape:
    """Fields mean what they do in Model. Counts of parameters are those of one layer."""

    layers: float = 0
    hidden: float = 1
    ffn_hidden: float = 1
    heads: float = 1
    kv_heads: float = 1
    head_dim: float = 1
    v_head_dim: float = 1
    vocab: float = 0
    gated_mlp: float = 0
    mlp_bias: float = 0
    quick_gelu: float = 0
    """Whether the activation is x * sigmoid(1.702 x), for which PyTorch has no kernel."""
    tied_embeddings: float = 0
    rms_norm: float = 0
    norms: float = 2
    qk_norm: float = 0
    rotary: float = 0
    window: float = NO_WINDOW
    window_share: float = 0
    """The share of the layers that have the window."""
    kv_lora_rank: float = 0
    q_lora_rank: float = 0
    rope_head_dim: float = 0
    moe_layers: float = 0
    experts: float = 1
    top_k: float = 0
    expert_ffn_hidden: float = 1
    shared_expert_ffn_hidden: float = 0

    embedding_parameters: float = 0
    attention_parameters: float = 0
    mlp_parameters: float = 0
    shared_expert_parameters: float = 0
    expert_parameters: float = 0
    router_parameters: float = 0
    norm_parameters: float = 0


@dataclass(frozen=True)
class Tower:
    """A vision tower, and its work for one sequence. A model with none has one of no layers."""

    blocks: Shape = field(default_factory=Shape)
    parameters: float = 0
    positions: float = 0
    pairs: float = 0
    """Pairs of positions that attend to one another, as a mean over the layers."""
    patch_values: float = 0
    visual_tokens: float = 0
    projector_inputs: float = 1
    projector_outputs: float = 0
    """The projector counts as one matrix with as many weights as all of its own."""


def decoder_shape(model: Model) -> Shape:
    parameters = count(model)
    moe_layers, dense_layers = max(model.moe_layers, 1), max(model.layers - model.moe_layers, 1)
    return Shape(
        **{key: float(getattr(model, key)) for key in _AS_IN_MODEL},
        rms_norm=float(model.norm == "rms"),
        rotary=float(model.positions == "rotary"),
        window=model.window or NO_WINDOW,
        window_share=model.window_layers / model.layers,
        experts=model.experts or 1,
        expert_ffn_hidden=model.expert_ffn_hidden or 1,
        embedding_parameters=parameters.embedding,
        attention_parameters=parameters.attention / model.layers,
        mlp_parameters=parameters.mlp / dense_layers,
        shared_expert_parameters=parameters.shared_experts / moe_layers,
        expert_parameters=parameters.experts / moe_layers,
        router_parameters=parameters.router / moe_layers,
        norm_parameters=parameters.norms / model.layers,
    )


def tower(model: Model, visual_tokens: int | None, images: int | None) -> Tower:
    vision = model.vision
    if vision is None:
        return NO_TOWER
    parameters = count(model)
    sizes = Counter(image_tokens(model, visual_tokens, images)).items()
    window_share = vision.window_layers / vision.layers
    whole_pairs = sum(repeats * vision.positions(tokens) ** 2 for tokens, repeats in sizes)
    windowed_pairs = sum(repeats * window_pairs(vision, tokens) for tokens, repeats in sizes)
    projector = vision.projector_shapes(model.hidden)
    return Tower(
        blocks=_tower_blocks(vision, model.family),
        parameters=parameters.vision + parameters.projector,
        positions=sum(repeats * vision.positions(tokens) for tokens, repeats in sizes),
        pairs=(1 - window_share) * whole_pairs + window_share * windowed_pairs,
        patch_values=vision.patch_values,
        visual_tokens=visual_tokens or 0,
        projector_inputs=projector[0][0],
        projector_outputs=weights(projector) / projector[0][0],
    )


def _tower_blocks(vision: Vision, family: str) -> Shape:
    return Shape(
        layers=vision.layers,
        hidden=vision.hidden,
        ffn_hidden=vision.ffn_hidden,
        heads=vision.heads,
        kv_heads=vision.heads,
        head_dim=vision.head_dim,
        v_head_dim=vision.head_dim,
        gated_mlp=float(vision.gated_mlp),
        quick_gelu=float(family == "qwen2_vl"),
        rms_norm=float(vision.norm == "rms"),
        rotary=float(vision.image_size is None),  # towers that take any size rotate; those of fixed tiles have a table
    )


NO_TOWER = Tower()
_AS_IN_MODEL = (
    *("layers", "hidden", "ffn_hidden", "heads", "kv_heads", "head_dim", "v_head_dim", "vocab", "gated_mlp"),
    *("tied_embeddings", "norms", "qk_norm", "kv_lora_rank", "q_lora_rank", "rope_head_dim"),
    *("mlp_bias", "moe_layers", "top_k", "shared_expert_ffn_hidden"),
)
