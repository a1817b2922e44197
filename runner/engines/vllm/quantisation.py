"""How a run's weights are quantised: as its checkpoint's are, or as the checkpoint that dummy weights pose as."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.core.errors import BadInput
from runner.core.quantisation import exempt_layers, first_weights, stored_precision, stored_quantisation
from runner.core.spec import RunSpec

INT4_GROUPS = (128, 64, 32)
"""Those that vLLM's kernels take. The first is the usual one."""
_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class Scheme:
    """What a quantization_config says of the weights that share a scale."""

    method: str = ""
    group: int = 0
    """Inputs of one row that share a scale; 0 where a whole row, or more, does."""
    block: tuple[int, ...] = ()
    """Outputs and inputs of a block that shares a scale."""
    exempt: tuple[str, ...] = ()
    """Names, or patterns, of the layers that are not quantised."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Scheme":
        weights = first_weights(config)
        group = weights.get("group_size") or config.get("group_size") or config.get("q_group_size") or 0
        block = weights.get("block_structure") or config.get("weight_block_size") or ()
        if block and (len(block) != 2 or min(block) < 1):
            raise ValueError(f"{block} is not the two sides of a block")
        exempt = tuple(exempt_layers(config))
        return cls(str(config.get("quant_method", "")).lower(), max(int(group), 0), tuple(map(int, block)), exempt)

    def exempts(self, layers: str) -> bool:
        """`layers` is a pattern for their names. A vision tower's layers have the same ones, and do not count."""
        return any(re.search(layers, name[-100:]) and "vis" not in name for name in self.exempt)


def checkpoint_scheme(spec: RunSpec) -> Scheme:
    """That of `arch.source`, if it has the run's precision."""
    stored = stored_quantisation(spec.arch.hf_config or {})
    try:
        return Scheme.of(stored) if stored and stored_precision(stored) == spec.precision else Scheme()
    except (AttributeError, TypeError, ValueError) as error:
        raise BadInput(
            f"The quantization_config of arch.source={spec.arch.source} cannot be read ({error}). "
            "Give the config.json that the checkpoint came with."
        ) from None


def posed_config(spec: RunSpec) -> dict[str, Any]:
    """The quantization_config of dummy weights, with which they get the kernels that a checkpoint would.

    It is empty where they pose as none. W8A8, W8A8 and W4A16 take their groups or blocks from `arch.source`.
    """
    options = spec.engine.model_dump()
    if options.get("weights") == "real" or "quantization" in options.get("args", ()):
        return {}
    stored, integers = checkpoint_scheme(spec), {"type": "int", "symmetric": True}
    if spec.precision == "fp8":
        # This method takes whole names only.
        routers = [f"model.layers.{layer}.mlp.{name}" for layer in range(spec.arch.layers) for name in _ROUTERS]
        config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
        blocks = {"weight_block_size": list(stored.block)} if stored.block else {}
        return {**config, **blocks, "ignored_layers": routers if spec.arch.experts else []}
    if spec.precision == "int8":
        return _compressed_tensors(
            "int-quantized",
            weights=integers | {"num_bits": 8, "strategy": "channel"},
            input_activations=integers | {"num_bits": 8, "strategy": "token", "dynamic": True},
        )
    if stored.method == "mxfp4":
        return {"quant_method": "mxfp4"}
    if spec.precision == "int4":
        group = stored.group if stored.group in INT4_GROUPS else INT4_GROUPS[0]
        weights = integers | {"num_bits": 4, "strategy": "group", "group_size": group}
        return _compressed_tensors("pack-quantized", weights=weights)
    return {}


def _compressed_tensors(layout: str, **scheme: Any) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": ["lm_head", f"re:.*\\.({'|'.join(_ROUTERS)})$"],
    }
