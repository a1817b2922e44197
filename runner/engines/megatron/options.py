"""The keys under `engine.` for Megatron. runner/core/software.py says what its switches mean."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from runner.core.record import CountOrZero, Positive, Seconds
from runner.core.software import Dispatcher, Fp8Recipe, Fusions, Optimizer
from runner.engines.argv import AbsolutePath, Words, absolute
from runner.engines.base import EngineOptions
from runner.engines.megatron.code_base import DEEPSPEED, Kind, can_balance, kind_of

BALANCE_FLAG = "--moe-router-force-load-balancing"
BIAS_FLAG = "--moe-router-force-biased"
TP_OVERLAP_FLAG = "--tp-comm-overlap"
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
NotNegative = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]


def _path_or_url(source: str) -> str:
    return source if re.match(r"\w+://", source) else absolute(source)


def _path_or_name(source: str) -> str:
    return absolute(source) if Path(source).expanduser().exists() else source


class MegatronOptions(EngineOptions):
    code_base: AbsolutePath | None = None
    """A checkout whose pretrain_gpt.py runs, in place of our script on the megatron-core package."""
    framework: str | None = None
    """It follows from `code_base` unless given."""
    year: Annotated[int, Field(strict=True, ge=1990, le=2200)] | None = None

    transformer_engine: bool | None = None
    flash_attention: bool | None = None
    fusions: Fusions = Fusions()
    overlap: bool | None = None
    tp_overlap: bool | None = None
    kernels_off: list[str] | None = None
    """Filled in, and not to be given: the kernels that a run on GPUs goes without."""
    balanced_routing: bool | None = None
    dispatcher: Dispatcher | None = None
    eager: bool | None = None
    fp8_recipe: Fp8Recipe | None = None
    fp8_params: bool | None = None
    bf16_gradients: bool | None = None
    optimizer: Optimizer | None = None
    optimizer_offload: bool = False
    param_offload: bool | None = None
    activation_offload: bool | None = None
    ends_as_layers: bool = False

    lr: Positive = 1e-4
    """The peak learning rate."""
    min_lr: NotNegative = 0.0
    """Where the decay ends."""
    lr_decay_style: Literal["constant", "linear", "cosine"] = "constant"
    lr_warmup_iters: CountOrZero = 0
    """Steps over which the learning rate rises to its peak."""
    weight_decay: NotNegative = 0.1
    """AdamW's."""
    clip_grad: Positive = 1.0
    """The gradient norm above which gradients are scaled down."""
    init_std: Positive = 0.02
    """The standard deviation of the initial weights."""
    dropout: Annotated[NotNegative, Field(lt=1)] = 0.0
    """Of attention and of hidden states."""
    loss_scale: Positive | None = None
    """A fixed scale for fp16. Unless given it is dynamic."""
    initial_scale_power: Annotated[CountOrZero, Field(le=40)] = 16
    """The dynamic scale starts at 2 to this power."""
    prescale_gradients: bool = False
    """DeepSpeed divides gradients before it reduces them, not after."""

    data: Annotated[str, AfterValidator(_path_or_url)] | None = None
    """An indexed dataset's prefix, or a JSONL file or URL. Random tokens unless given."""
    text_key: str = "text"
    """The key of each JSONL line that holds its text."""
    tokenizer: Annotated[str, AfterValidator(_path_or_name)] | None = None
    """A tokenizer.json, a folder or a hub id. Unless given, each byte of UTF-8 is a token."""
    cache: AbsolutePath | None = None
    """Where tokenised JSONL is kept. By default meshrunner/data under XDG_CACHE_HOME or ~/.cache."""
    download_limit_s: Seconds = 600.0
    """The longest that fetching a URL may take."""

    profile: bool = False
    """Profiles one more, untimed step: traces go into `trace/`, and the result gets a measured breakdown."""
    extra_args: Words = Field(default_factory=list)
    """More of Megatron's own flags. With one that the estimator does not know, the run has no prediction."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.code_base)

    @property
    def deepspeed(self) -> bool:
        """A job from elsewhere has no checkout here, so its framework tells."""
        return DEEPSPEED in (self.kind, self.framework)

    @property
    def balances(self) -> bool:
        return self.balanced_routing is not False and can_balance(self.code_base)

    @property
    def extra_flags(self) -> list[str]:
        return [word.partition("=")[0] for word in self.extra_args if word.startswith("--")]

    @model_validator(mode="after")
    def _take_the_flag_for_its_key(self) -> Self:
        if TP_OVERLAP_FLAG in self.extra_args and self.tp_overlap is not False:
            others = [word for word in self.extra_args if word != TP_OVERLAP_FLAG]
            self.__dict__.update(tp_overlap=True, extra_args=others)
        return self

    @model_validator(mode="after")
    def _name_the_framework(self) -> Self:
        if self.deepspeed and self.framework is None:
            self.__dict__["framework"] = self.kind  # frozen, and no copy may be returned from here
        return self
