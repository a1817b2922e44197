"""What a run asks that its code base cannot honour, besides its layout and kernels."""

from runner.core.errors import BadInput
from runner.core.model import Model
from runner.core.recompute import recomputes
from runner.core.spec import RunSpec
from runner.engines.megatron.code_base import DEEPSPEED, broken_by_fpdt
from runner.engines.megatron.extra_args import check_extra_args
from runner.engines.megatron.hybrids import projection_widths, unbuildable
from runner.engines.megatron.kernels import check_kernels, computes_in
from runner.engines.megatron.lacking import check_code_base
from runner.engines.megatron.libraries import possible
from runner.engines.megatron.options import BALANCE_FLAG, CONNECTIONS, MegatronOptions


def check(spec: RunSpec) -> None:
    options = MegatronOptions.of(spec)
    _check_framework(options)
    _check_model(spec.arch, options)
    check_code_base(spec, options)
    check_kernels(spec, possible(spec))
    _check_settings(spec, options)
    check_extra_args(spec, options)


def _check_framework(options: MegatronOptions) -> None:
    if options.framework is None:
        return
    from runner.estimate.framework_entries import entry_for, lineage  # late: few runs name one

    family = DEEPSPEED if options.kind == DEEPSPEED else "megatron-core"
    if family not in (entry.name for entry in lineage(entry_for(options.framework))):
        raise BadInput(
            f"engine.framework={options.framework} is not built on {family}, which this run launches, so its "
            "prediction would be for another job. Leave it out, or try engine=estimator."
        )


def _check_model(arch: Model, options: MegatronOptions) -> None:
    if arch.vision:
        raise BadInput(
            f"engine=megatron trains text models, and arch={arch.name} has a vision tower. "
            "Try arch=gpt, arch=llama or arch=moe, or engine=autosp."
        )
    latent = arch.kv_lora_rank > 0
    lacking: dict[str, object] = {
        "attention and MLP side by side (arch.parallel_block)": arch.parallel_block,
        f"{arch.norms} norms in a block (arch.norms)": arch.norms != 2,
        "biases on some linear layers only (arch.qkv_bias, arch.out_bias, arch.mlp_bias)": (
            arch.out_bias != arch.mlp_bias
            or arch.mlp_bias > arch.qkv_bias
            or ((options.deepspeed or latent) and arch.qkv_bias != arch.mlp_bias)
        ),
        "biases in shared experts (arch.mlp_bias, arch.shared_expert_ffn_hidden)": (
            arch.mlp_bias and arch.shared_expert_ffn_hidden
        ),
        "values of another width than keys (arch.v_head_dim)": not latent and arch.v_head_dim != arch.head_dim,
        "rotary positions on heads of odd width (arch.head_dim)": (
            arch.positions == "rotary" and (arch.rope_head_dim or arch.head_dim) % 2
        ),
        "latent attention with no rotary part (arch.rope_head_dim)": (
            latent and not (arch.rope_head_dim and arch.positions == "rotary")
        ),
        "multi-token prediction over learned positions (arch.mtp_layers, arch.positions)": (
            arch.mtp_layers and arch.positions == "learned"
        ),
    }
    lacking |= unbuildable(arch)
    if options.deepspeed:
        lacking |= {
            "layers of several kinds (arch.mixers, arch.mlps)": arch.mixers or arch.mlps,
            "a gate on attention (arch.attention_gate)": arch.attention_gate,
            "a latent for the experts (arch.expert_latent)": arch.expert_latent,
            "multi-token prediction (arch.mtp_layers)": arch.mtp_layers,
            "latent attention (arch.kv_lora_rank)": latent,
            "norms on queries and keys (arch.qk_norm)": arch.qk_norm,
            "shared experts (arch.shared_expert_ffn_hidden)": arch.shared_expert_ffn_hidden,
            "leading dense layers (arch.dense_layers)": arch.dense_layers,
            "grouped queries (arch.kv_heads), which this checkout splits as if there were none": (
                arch.kv_heads < arch.heads and broken_by_fpdt(options.code_base)
            ),
        }
    if lack := next((what for what, has in lacking.items() if has), None):
        raise BadInput(
            f"{options.kind} cannot build arch={arch.name}, which has {lack}. Change that, or try engine=estimator."
        )


def _check_settings(spec: RunSpec, options: MegatronOptions) -> None:
    multiple = 32 if options.fp8_recipe == "mxfp8" else 16
    hardware = f"hardware={spec.hardware.name}" if spec.hardware else "this one"
    faults = {
        f"precision=fp8 needs a recurrent mixer's projection a multiple of {multiple} wide. Try precision=bf16.": (
            spec.precision == "fp8" and any(width % multiple for width in projection_widths(spec.arch))
        ),
        "Megatron-DeepSpeed cannot pipeline rotary positions since 676a482. Try pp=1, or an earlier checkout.": (
            spec.pp > 1 and spec.arch.positions == "rotary" and broken_by_fpdt(options.code_base)
        ),
        f"engine.min_lr={options.min_lr:g} is above engine.lr={options.lr:g}. Lower it.": options.min_lr > options.lr,
        f"precision={spec.precision} needs a GPU that computes in it, and {hardware} does not. Leave it out.": (
            spec.precision != "fp32" and not computes_in(spec, spec.precision)
        ),
        "engine.loss_scale is for precision=fp16. Leave it out.": options.loss_scale and spec.precision != "fp16",
        "engine.optimizer_offload=true needs a GPU. Leave it out.": (
            options.optimizer_offload and spec.device == "cpu"
        ),
        "engine.param_offload=true needs a GPU. Leave it out.": options.param_offload and spec.device == "cpu",
        "engine.optimizer=muon cannot run in fp16. Try precision=bf16.": (
            options.optimizer == "muon" and spec.precision == "fp16"
        ),
        "engine.fp8_recipe=mxfp8 needs a GPU that scales small blocks, as Blackwell does. Try tensorwise.": (
            options.fp8_recipe == "mxfp8" and not computes_in(spec, "fp4")
        ),
        "engine.eager=false cannot recompute dropout inside a CUDA graph. Try recompute=none or engine.dropout=0.": (
            options.eager is False and options.dropout and (recomputes(spec, "core_attn") or recomputes(spec, "mlp"))
        ),
        f"zero={spec.zero} is Megatron's FSDP, which refuses env.{CONNECTIONS}=1. Leave that out.": (
            spec.zero > 1 and not options.deepspeed and spec.env.get(CONNECTIONS) == "1"
        ),
        "engine.prescale_gradients=true is a setting of Megatron-DeepSpeed at zero=0. Leave it out.": (
            options.prescale_gradients and (spec.zero > 0 or not options.deepspeed)
        ),
        "engine.ends_as_layers=true needs pp above 1, and not Megatron-DeepSpeed. Leave it out.": (
            options.ends_as_layers and (spec.pp == 1 or options.deepspeed)
        ),
        f"engine.balanced_routing=true needs {BALANCE_FLAG}, which {options.code_base} lacks. "
        "Use a newer Megatron-LM, or leave it out to time the router as it is.": (
            spec.arch.experts and options.balanced_routing and not options.balances
        ),
    }
    if broken := next((fault for fault, holds in faults.items() if holds), None):
        raise BadInput(broken)
