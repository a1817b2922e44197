"""Prints what Megatron itself makes of each command line in a JSON list on standard input.

This process plays rank 0 of each run, in a process group whose collectives do nothing.
"""

import contextlib
import importlib
import io
import json
import os
import sys
import typing

import typing_extensions

from runner.engines.megatron import worker_cpu

typing.override = typing_extensions.override
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
worker_cpu.adapt()

import torch  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.training import arguments  # noqa: E402
from megatron.training.argument_utils import gpt_config_from_args  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

from runner.engines.megatron import worker_layers  # noqa: E402

worker_layers.adapt(flash_attention=True)
# Its config asks whether Transformer Engine's fused kernels are there. None of them is called.
for module, names in {
    "models.common.embeddings.rope_utils": ["fused_apply_rotary_pos_emb"],
    "transformer.moe.moe_utils": [
        "fused_permute",
        "fused_permute_with_probs",
        "fused_unpermute",
        "fused_sort_chunks_by_index",
        "fused_sort_chunks_by_index_with_probs",
    ],
}.items():
    vars(importlib.import_module(f"megatron.core.{module}")).update(dict.fromkeys(names, NotImplemented))
PARSER = arguments.add_megatron_arguments(arguments.argparse.ArgumentParser(allow_abbrev=False))


class Accepted(Exception):
    pass


def check_arguments(flags, gpus, vpp):
    args = PARSER.parse_args(flags)
    args.rank, args.world_size, asked = 0, gpus, args.sequence_parallel
    arguments.validate_args(args)
    assert args.sequence_parallel == asked, "it switched sequence parallelism off"
    assert (args.virtual_pipeline_model_parallel_size or 1) == vpp, "it made another count of virtual stages"
    config = gpt_config_from_args(args)
    config.finalize()
    return args, config


def check_start(args, config):
    """Megatron makes some checks only as it builds the model, and in its first forward pass."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.world_size)
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        config.transformer.context_parallel_size = 1  # a ring needs Transformer Engine; its ranks become replicas
        stages = range(args.virtual_pipeline_model_parallel_size or 0) or [None]
        groups, builder = ProcessGroupCollection.use_mpu_process_groups(), config.get_builder_cls()(config)
        model = [builder.build_model(groups, vp_stage=stage) for stage in stages]
        for chunk in model:
            chunk.model_type = ModelType.encoder_or_decoder
        first_forward(args, model)
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def first_forward(args, model):
    def stop(*_):
        raise Accepted

    def forward(_, chunk):
        tokens = torch.zeros(args.micro_batch_size, args.seq_length // args.context_parallel_size, dtype=torch.long)
        mlp = chunk.decoder.layers[0].mlp
        getattr(mlp, "router", mlp).register_forward_pre_hook(stop)
        chunk(tokens, tokens, None)

    with contextlib.suppress(Accepted):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None] * len(model),
            model=model,
            num_microbatches=args.global_batch_size // args.micro_batch_size // args.data_parallel_size,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
        )


def refusal(flags, gpus, vpp, start):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            args, config = check_arguments(flags, gpus, vpp)
            if start:
                check_start(args, config)
    except (AssertionError, ValueError, RuntimeError, ZeroDivisionError, SystemExit) as error:
        return repr(error)
    return None


def listing(flags, gpus, vpp):
    """The arguments, as a run's log begins with them."""
    args, _ = check_arguments(flags, gpus, vpp)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        arguments._print_args("arguments", args)
    return printed.getvalue()


def parser():
    """Each flag's argument, and the value that a switch gives it."""
    actions = (action for action in PARSER._actions if action.dest != "help")
    return {
        flag: [action.dest, action.const if action.nargs == 0 else None]
        for action in actions
        for flag in action.option_strings
    }


QUESTIONS = {"refusal": refusal, "listing": listing, "parser": parser}
print(json.dumps([QUESTIONS[case.pop("question", "refusal")](**case) for case in json.load(sys.stdin)]))
