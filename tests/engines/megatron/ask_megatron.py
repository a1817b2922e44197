"""Prints what Megatron itself makes of each command line in a JSON list on standard input.

This process plays rank 0 of each run, in a process group whose collectives do nothing.
"""

import contextlib
import io
import itertools
import json
import sys
import typing

import typing_extensions

from runner.engines.megatron import worker_cpu

typing.override = typing_extensions.override
worker_cpu.adapt()

import hybrid_stand_ins  # noqa: E402
import torch  # noqa: E402
from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import FullyShardedDataParallel  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset  # noqa: E402
from megatron.training import arguments  # noqa: E402
from megatron.training.argument_utils import gpt_config_from_args, hybrid_config_from_args  # noqa: E402
from megatron.training.training import get_megatron_ddp_config  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

from runner.engines.megatron import worker_cpu_fsdp, worker_layers, worker_recompute  # noqa: E402
from runner.engines.megatron.worker_validate import validate  # noqa: E402

worker_layers.adapt(flash_attention=True)
worker_recompute.adapt(no_gpu=True)
worker_cpu_fsdp.adapt()
hybrid_stand_ins.adapt()
PARSER = arguments.add_megatron_arguments(arguments.argparse.ArgumentParser(allow_abbrev=False))
arguments.add_megatron_arguments = lambda _: PARSER  # making it is most of the time that a question takes
REFUSALS = (AssertionError, ValueError, RuntimeError, ZeroDivisionError)


class Accepted(Exception):
    pass


def check_arguments(flags, gpus, vpp, env):
    args, transformer = validate(flags, gpus, env)
    assert args.sequence_parallel == ("--sequence-parallel" in flags), "it switched sequence parallelism off"
    assert (args.virtual_pipeline_model_parallel_size or 1) == vpp, "it made another count of virtual stages"
    config = (hybrid_config_from_args if args.hybrid_layer_pattern else gpt_config_from_args)(args, transformer)
    if args.cuda_graph_impl == "none":  # it looks for a setting that no flag reaches, and a job never calls it
        config.finalize()
    return args, config


@contextlib.contextmanager
def building(args, config, rank=0):
    """A rank's virtual stages and its groups."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=args.world_size)
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        config.transformer.context_parallel_size = 1  # a ring needs Transformer Engine; its ranks become replicas
        groups, builder = ProcessGroupCollection.use_mpu_process_groups(), config.get_builder_cls()(config)
        yield builder.build_distributed_models(groups, wrap_with_ddp=False, mixed_precision_wrapper=None), groups
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def check_start(args, config):
    """Megatron makes some checks only as it builds the model, and in its first forward pass."""
    with building(args, config) as (model, groups):
        first_forward(args, model)
        if args.use_megatron_fsdp:
            FullyShardedDataParallel(config.transformer, get_megatron_ddp_config(args), model[0], pg_collection=groups)


def first_forward(args, model):
    def stop(*_):
        raise Accepted

    def forward(_, chunk):
        tokens = torch.zeros(args.micro_batch_size, args.seq_length // args.context_parallel_size, dtype=torch.long)
        for layer in chunk.decoder.layers[:1]:
            getattr(layer.mlp, "router", layer.mlp).register_forward_pre_hook(stop)
        chunk(tokens, tokens, None)
        stop()

    with contextlib.suppress(Accepted):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None] * len(model),
            model=model,
            num_microbatches=args.global_batch_size // args.micro_batch_size // args.data_parallel_size,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
        )


def refusal(flags, gpus, vpp, env, start=False):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            args, config = check_arguments(flags, gpus, vpp, env)
            if start:
                check_start(args, config)
    except REFUSALS as error:
        return repr(error)
    return None


def listing(flags, gpus, vpp, env):
    """The arguments, as a run's log begins with them."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        args, _ = validate(flags, gpus, env)
    assert (args.virtual_pipeline_model_parallel_size or 1) == vpp, "it made another count of virtual stages"
    return printed.getvalue()


def stages(flags, gpus, vpp, env):
    """The first layer and the count of layers that it builds in each virtual stage, as the forward pass meets them."""
    with contextlib.redirect_stdout(io.StringIO()):
        args, config = check_arguments(flags, gpus, vpp, env)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(args.virtual_pipeline_model_parallel_size)
    built = []
    for chunk, rank in itertools.product(range(vpp) if vpp > 1 else [None], range(args.pipeline_model_parallel_size)):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        built.append(
            [ask(config.transformer, chunk, rank) for ask in (get_transformer_layer_offset, get_num_layers_to_build)]
        )
    parallel_state.destroy_model_parallel()
    return built


def layers(flags, gpus, vpp, env):
    """Each virtual stage's layers as it builds them, in the letters of `mixers` and `mlps`, and their weights."""
    letters = {"SelfAttention": "A", "MambaMixer": "M", "GatedDeltaNet": "D", "MLP": "P", "MoELayer": "E"}

    def letter(*parts):
        return "".join(letters.get(type(part).__name__, "") for part in parts) or "_"

    def of_layer(layer):
        mixer, attention, mlp = (getattr(layer, name, None) for name in ("mixer", "self_attention", "mlp"))
        return letter(mixer, attention) + letter(mlp)

    built, weights = {}, 0
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            args, config = check_arguments(flags, gpus, vpp, env)
            for rank in range(pp := args.pipeline_model_parallel_size):
                with building(args, config, rank * gpus // pp) as (model, _):
                    for number, chunk in enumerate(model):
                        built[number * pp + rank] = [*map(of_layer, chunk.decoder.layers)]
                        weights += sum(weight.numel() for weight in chunk.parameters())
    except REFUSALS as error:
        return {"refusal": repr(error)}
    return {"refusal": None, "stages": [built[stage] for stage in sorted(built)], "parameters": weights}


def parser():
    """Each flag's argument, and the value that a switch gives it."""
    actions = (action for action in PARSER._actions if action.dest != "help")
    return {
        flag: [action.dest, action.const if action.nargs == 0 else None]
        for action in actions
        for flag in action.option_strings
    }


QUESTIONS = {"refusal": refusal, "listing": listing, "stages": stages, "layers": layers, "parser": parser}
print(json.dumps([QUESTIONS[case.pop("question", "refusal")](**case) for case in json.load(sys.stdin)]))
