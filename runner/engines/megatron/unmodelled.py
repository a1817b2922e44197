"""Which of the arguments that a log lists describe a job that our keys cannot."""

import re
from collections.abc import Callable, Mapping

from runner.core.overrides import format_overrides
from runner.core.secrets import blanked_override
from runner.engines.megatron.arguments import OFF, Arguments, declared
from runner.engines.megatron.logged_spec import (
    has_experts,
    logged_ends_as_layers,
    logged_offload,
    logged_precision,
    logged_recompute,
    logged_window,
)

_SHORT_VALUE = re.compile(r"[\w.+ -]{1,24}")


def _recomputes_every_layer(args: Arguments) -> bool:
    """`block` recomputes so many layers of each virtual stage, which may be all."""
    stages = (args.count("pipeline_model_parallel_size") or 1) * (
        args.count("virtual_pipeline_model_parallel_size") or 1
    )
    enough = args.count("recompute_num_layers") * stages >= args.count("num_layers") > 0
    return args.get("recompute_method") == "block" and enough


CONDITIONS: Mapping[str, Callable[[Arguments], bool]] = {
    "full_recompute": lambda args: logged_recompute(args) == "full" and not _recomputes_every_layer(args),
    "selective_recompute": lambda args: logged_recompute(args) == "selective",
    "fp8": lambda args: logged_precision(args) == "fp8",
    "offload": lambda args: bool(logged_offload(args)),
    "no_offload": lambda args: not logged_offload(args),
    "fused_loss": lambda args: args.is_set("cross_entropy_loss_fusion"),
    "tp_overlap": lambda args: args.is_set("tp_comm_overlap"),
    "vpp": lambda args: args.count("virtual_pipeline_model_parallel_size") > 1,
    "cp": lambda args: args.count("context_parallel_size") > 1,
    "ep": lambda args: args.count("expert_model_parallel_size") > 1,
    "experts": has_experts,
}
"""Those that arguments.toml names under [only_with]."""


def unmodelled_arguments(args: Arguments) -> dict[str, str | None]:
    """Each as `name=value`, with the key that it makes untrue, if any."""
    names: dict[str, str | None] = {}
    for name, value in args.items():
        if (entry := declared(name)) is None:
            names |= {} if value in OFF else {name: None}
        elif entry.plain and value not in entry.plain and (not entry.only_with or CONDITIONS[entry.only_with](args)):
            names[name] = entry.falsifies
    if logged_ends_as_layers(args):
        names.pop("pp_partition_method", None)
    return {_shown(name, args[name]): key for name, key in (names | _unmodelled_together(args)).items()}


def _unmodelled_together(args: Arguments) -> dict[str, str | None]:
    """Those that a key can say only in some combinations."""
    tp, ep = args.count("tensor_model_parallel_size") or 1, args.count("expert_model_parallel_size") or 1
    half_an_end = not logged_ends_as_layers(args)
    of_the_layout = {
        # Experts that are dealt out are whole, and others are split as any MLP is.
        "expert_tensor_parallel_size": (
            has_experts(args) and args.count("expert_tensor_parallel_size") not in (0, 1 if ep > 1 else tp)
        ),
        "enable_expert_tensor_parallelism": (
            has_experts(args) and tp > 1 and not args.is_set("enable_expert_tensor_parallelism")
        ),
        # `overlap` is one switch for both collectives.
        "overlap_param_gather": (
            args.is_set("use_distributed_optimizer")
            and args.count("world_size") != tp * (args.count("pipeline_model_parallel_size") or 1)
            and args.is_set("overlap_grad_reduce") != args.is_set("overlap_param_gather")
        ),
        **{
            name: half_an_end and args.is_set(name)
            for name in ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
        },
        "transformer_impl": args.is_set("deepspeed") and args.get("transformer_impl") != "local",
    }
    of_the_model = {
        "num_experts": args.is_set("num_experts") and not args.count("num_experts"),  # a count for each layer
        "window_size": args.is_set("window_size") and not logged_window(args),
    }
    groups = ((None, of_the_layout), ("arch", of_the_model))
    return {name: key for key, group in groups for name, holds in group.items() if holds and name in args}


def _shown(name: str, value: str) -> str:
    """A fork's argument may hold a secret, whose shape is lost in lower case. So a long value is left out."""
    (setting,) = format_overrides({name: value})
    return setting if _SHORT_VALUE.fullmatch(value) and blanked_override(setting) == setting else name
