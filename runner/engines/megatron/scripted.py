"""The job that a launch script starts: the arguments that Megatron would list for it, read as those of a log are."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.core.errors import BadInput
from runner.core.knobs import dotted, with_keys
from runner.core.model import MOST_LAYERS
from runner.core.secrets import scrub
from runner.engines.base import BLOCKING_VARIABLES
from runner.engines.deepspeed_config import OFFLOADS, DeepSpeedConfig, parse_config, read_config
from runner.engines.logs.megatron import MegatronLog
from runner.engines.megatron.arguments import Arguments, Flag, in_scripts, split_flags
from runner.engines.megatron.code_base import DEEPSPEED
from runner.engines.megatron.described import Described, described
from runner.engines.megatron.logged_layers import logged_pattern, stack_stages
from runner.engines.megatron.logged_stages import written_out
from runner.engines.megatron.script_flags import ScriptFlags, matters
from runner.engines.megatron.unmodelled import unmodelled_arguments
from runner.engines.scripts.launch import Launch, read_launches
from runner.engines.scripts.unknowns import MARK

LAST_YEAR_OF_OLDER = 2023
MOST_NAMED = 8
_TRAINS_A_GPT = re.compile(r"pretrain_(gpt|llama|mamba|hybrid|qwen|mistral|mixtral|deepseek|glm|falcon)[\w.]*\.py")
_OF_A_LAUNCH = re.compile(r"--(num-layers|hidden-size|micro-batch-size|tensor-model-parallel-size)(=.*)?")
_REQUIRED = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size")
_VOCABULARIES = {"gpt2bpetokenizer": ("GPT-2", 50257), "llama2tokenizer": ("Llama 2", 32000)}
_UNQUOTED_MARKS = re.compile(rf'("(?:\\.|[^"\\])*")|([\w.+-]*{MARK.pattern}[^,}}\]\s]*)')


class ScriptedJob(NamedTuple):
    described: Described
    flags: Sequence[Flag]
    known_arguments: Collection[str]
    """Those that its code base has."""
    remarks: list[str]
    """What was assumed."""
    gpus_per_node: int | None
    """The ranks that it starts on a node, where it says so."""


def read_script(
    path: Path, arguments: Sequence[str], values: Mapping[str, Any], typed: Collection[str], programs: Collection[str]
) -> ScriptedJob:
    """`values` is a composed config, and `typed` has the keys of the command line. They win over the script.

    The user says of `programs` that they train as pretrain_gpt.py does.
    """
    environment = {name: str(value) for name, value in (values.get("env") or {}).items()}
    given = {key: value for key, value in dotted(values).items() if key in typed}
    given |= {"arch": values["arch"]} if "arch" in typed else {}
    try:
        launches = read_launches(path, environment, arguments, lambda word: bool(_OF_A_LAUNCH.fullmatch(word)))
        return _Reader(_the_one(launches, path, programs), given).job({**values, "env": None}, typed)
    except BadInput as error:
        raise BadInput(scrub(MARK.sub("...", str(error)))) from None


def _the_one(launches: Sequence[Launch], path: Path, programs: Collection[str]) -> Launch:
    if not (trainings := [one for one in launches if _TRAINS_A_GPT.fullmatch(one.program) or one.program in programs]):
        program = launches[0].program[:80]
        raise BadInput(
            f"{path} starts {program}, which is not known to train a GPT. "
            f"If it does so as pretrain_gpt.py does, add --ignore {program}"
        )
    jobs = {(one.ranks, *(flag for flag in split_flags(one.argv) if matters(flag.name))) for one in trainings}
    if len(jobs) > 1:
        lines = ", ".join(map(str, dict.fromkeys(launch.line for launch in trainings)))
        raise BadInput(f"{path} may start {len(jobs)} different jobs (line {lines}). Give a copy that starts one.")
    return trainings[0]


class _Reader:
    def __init__(self, launch: Launch, given: Mapping[str, Any]) -> None:
        self._launch, self._given, self._script = launch, given, ScriptFlags(launch, given)
        self._remarks: list[str] = []
        self._unmodelled = [] if _TRAINS_A_GPT.fullmatch(launch.program) else [launch.program[:80]]
        defaults, flags = self._script.defaults.items(), self._script.flags.items()
        self._listing = {name: str(value) for name, value in defaults if value != 0 or value is False}
        # Its default would fix the group that ZeRO shards over.
        self._listing.pop("num_distributed_optimizer_instances", None)
        self._listing |= {name: " ".join(flag.words) or flag.value for name, flag in flags}

    def job(self, values: Mapping[str, Any], typed: Collection[str]) -> ScriptedJob:
        script, listing, nulls = self._script, self._listing, {key for key in typed if key not in self._given}
        listing["world_size"] = self._gpus()
        config = self._config() if script.framework == DEEPSPEED else None
        self._add_the_vocabulary()
        self._add_the_scheduled_batch()
        if script.lacking:
            raise BadInput(
                "\n".join(
                    ["Some of the job's settings are known only when the script runs.", *dict.fromkeys(script.lacking)]
                )
            )
        _derive(listing, has_model="arch" in self._given)
        unsaid = [setting for setting, key in unmodelled_arguments(Arguments(listing)).items() if key == "arch"]
        if unsaid and "arch" not in self._given:
            raise BadInput(f"No keys describe its model, which has {', '.join(unsaid)}. Give the nearest as arch=.")
        if config:
            _check_batch(config, Arguments(listing))
        if script.framework == "megatron-lm" and "engine.framework" not in typed:
            older = {"engine.framework": script.framework, "engine.year": LAST_YEAR_OF_OLDER}
            values = with_keys(values, {key: self._given.get(key, value) for key, value in older.items()})
            typed = [*typed, *older]

        def overruled(given: Mapping[str, Any], scripted: Mapping[str, Any], prefix: str) -> dict[str, Any]:
            return {key: value for key, value in scripted.items() if prefix + key not in nulls} | dict(given)

        try:
            job = described(MegatronLog(), args := Arguments(listing), values, typed, overruled)
        except BadInput as error:
            raise BadInput(" ".join([str(error), *self._unset_words()])) from None
        environment = self._launch.environment
        blocking = [f"{name}=1" for name in BLOCKING_VARIABLES if environment.get(name, "") not in ("", "0")]
        job.unmodelled.update(dict.fromkeys([*self._unmodelled, *blocking]))
        each = self._launch.ranks_a_node
        each_node = int(each) if each.isdecimal() and "gpus" not in self._given else None
        known = script.defaults.keys() | listing
        if script.framework == DEEPSPEED and any(in_scripts("bigscience", name) for name in script.flags):
            known = {name for name in known if not in_scripts("newer_than_bigscience", name)}
        return ScriptedJob(job, list(script.flags.values()), known, self._assumed(args), each_node)

    def _gpus(self) -> str:
        if "gpus" in self._given:
            return str(self._given["gpus"])
        return self._script.supplied("The count of GPUs", self._launch.ranks, "gpus") or ""

    def _config(self) -> DeepSpeedConfig | None:
        """DeepSpeed's, whose settings join the arguments as they do in a log."""
        flag = self._script.flags.get("deepspeed_config")
        if (text := self._launch.read("".join(flag.words)) if flag else None) is None or MARK.fullmatch(text):
            self._remarks.append("Its DeepSpeed config was not found, and is taken to set no more than was given.")
            if "zero" not in self._given:
                self._script.lacking.append(
                    "Its DeepSpeed config is not here. Put it beside the script, or give zero=."
                )
            return None
        quoted = _UNQUOTED_MARKS.sub(lambda found: found[1] or f'"{found[2]}"', text)
        settings = parse_config(quoted, "Its DeepSpeed config")
        config = read_config(settings, "Its DeepSpeed config", self._given.get("zero"))
        for key in config.left_open.keys() & {"zero", "engine.overlap", *OFFLOADS}:
            value = str(dotted(settings)[config.left_open[key]])
            if self._script.supplied(config.left_open[key], value, key) == value:
                raise BadInput(f"{config.left_open[key]} of its DeepSpeed config is {value[:40]!r}, which is no value.")
        devices = {
            setting.split(".")[1]: "cpu" if config.keys.get(key) else "none" for key, setting in OFFLOADS.items()
        }
        parts = devices | {"overlap_comm": config.keys.get("engine.overlap")}
        self._listing |= {f"deepspeed.{name}": str(value) for name, value in parts.items()}
        self._listing["zero_optimization_stage"] = str(config.keys.get("zero"))
        self._unmodelled += config.unmodelled
        self._remarks += tuning_words(config)
        return config

    def _add_the_vocabulary(self) -> None:
        args = Arguments(self._listing)
        if padded := args.count("pad_vocab_size_to"):
            self._listing["padded_vocab_size"] = str(padded)
        if self._given.keys() & {"arch", "arch.vocab"} or padded or args.count("vocab_size", "padded_vocab_size"):
            return
        if known := _VOCABULARIES.get(args.get("tokenizer_type", "gpt2bpetokenizer" * args.is_set("merge_file"))):
            self._listing["vocab_size"] = str(known[1])
            self._remarks.append(f"The vocabulary is taken to be {known[0]}'s {known[1]:,}. arch.vocab= gives another.")
        elif not any("arch.vocab=" in sentence for sentence in self._script.lacking):
            self._script.lacking.append("The vocabulary depends on its tokenizer's files. Give arch.vocab=.")

    def _add_the_scheduled_batch(self) -> None:
        """A schedule such as `0:768 250B:1536` takes the place of --global-batch-size."""
        schedule = self._listing.get("step_batch_size_schedule", "")
        sizes = [entry.partition(":")[2] for entry in schedule.replace(",", " ").split()]
        if sizes and all(map(str.isdecimal, sizes)):
            self._listing["global_batch_size"] = str(max(map(int, sizes)))
        elif sizes and "global_batch" not in self._given:
            self._script.lacking.append("Its --step-batch-size-schedule cannot be read. Give global_batch=.")

    def _assumed(self, args: Arguments) -> list[str]:
        framework = self._script.framework
        remarks = {
            f"Its flags are those of Megatron-LM until {LAST_YEAR_OF_OLDER}, which is what is predicted.": (
                framework == "megatron-lm"
            ),
            "Its dropout is left out of the prediction.": (
                not framework and args.is_set("hidden_dropout", "attention_dropout")
            ),
            "Its batch grows at first. The prediction is for the full one.": (
                args.is_set("rampup_batch_size", "step_batch_size_schedule")
            ),
        }
        return [*self._remarks, *self._unset_words(), *filter(remarks.get, remarks)]

    def _unset_words(self) -> list[str]:
        unset = list(self._script.taken_as_unset)
        names = ", ".join(unset[:MOST_NAMED]) + f" and {len(unset) - MOST_NAMED} more" * (len(unset) > MOST_NAMED)
        return [f"The script reads {names} from its environment, taken to be empty. env.NAME= sets one."] * bool(unset)


def tuning_words(config: DeepSpeedConfig) -> list[str]:
    return [f"The prediction takes DeepSpeed's defaults for {', '.join(config.tuning)}."] * bool(config.tuning)


def _derive(listing: dict[str, str], *, has_model: bool) -> None:
    """What Megatron's `validate_args` works out."""
    for name in [name for name in listing if in_scripts("patterns", name)]:
        listing[name] = _pattern(name, listing[name])
    args = Arguments(listing)
    stages = stack_stages(args) if logged_pattern(args) else []
    layers = len("".join(stages)) or args.count("num_layers", "encoder_num_layers")
    listing |= {"num_layers": str(layers), "seq_length": str(args.count("seq_length", "encoder_seq_length"))}
    if absent := [name for name in _REQUIRED[3 * has_model :] if not Arguments(listing).count(name)]:
        raise BadInput(f"The launch has no --{absent[0].replace('_', '-')}, without which Megatron does not start.")
    tp, pp = (args.count(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline"))
    replica = tp * pp * (args.count("context_parallel_size") or 1) * (args.count("ds_sequence_parallel_size") or 1)
    hidden, step = args.count("hidden_size"), tp * args.count("make_vocab_size_divisible_by") or 1
    unless_given = {
        "global_batch_size": args.count("micro_batch_size") * (args.count("world_size") // replica),
        "ffn_hidden_size": int(4 * hidden * 2 / 3 / 64) * 64 if args.is_set("swiglu") else 4 * hidden,
        "padded_vocab_size": -(-args.count("vocab_size") // step) * step,
        "virtual_pipeline_model_parallel_size": len(stages) // pp or _virtual_stages(args, layers, pp),
        "mtp_num_layers": args.get(logged_pattern(args) or "", "").count("/"),
    }
    listing |= {name: str(value) for name, value in unless_given.items() if value and not args.count(name)}
    if not args.count("moe_ffn_hidden_size"):
        listing["moe_ffn_hidden_size"] = listing.get("ffn_hidden_size", "none")
    rotary = args.is_set("use_rotary_position_embeddings") or args.get("position_embedding_type") == "rope"
    needs = {
        "sequence_parallel": tp > 1,
        "apply_rope_fusion": rotary,
        "bias_gelu_fusion": args.is_set("add_bias_linear"),
    }
    listing |= {name: "false" for name, is_met in needs.items() if name in listing and not is_met}


def _virtual_stages(args: Arguments, layers: int, pp: int) -> int:
    if args.is_set("pipeline_model_parallel_layout"):
        return (written_out(args.printed["pipeline_model_parallel_layout"]).count("|") + 1) // pp
    if not (each := args.count("num_layers_per_virtual_pipeline_stage")):
        return args.count("num_virtual_stages_per_pipeline_rank")
    places = layers + sum(args.is_set(f"account_for_{end}_in_pipeline_split") for end in ("embedding", "loss"))
    if places % (pp * each):
        raise BadInput(f"{pp} stages cannot cut {places} layers into virtual stages of {each}. Megatron refuses that.")
    return places // (pp * each)


def _pattern(name: str, text: str) -> str:
    """Megatron gives it to `eval`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.List(elts=items):
                return [int(value(item)) for item in items]
            case ast.BinOp(left, ast.Add(), right):
                return value(left) + value(right)
            case ast.BinOp(left, ast.Mult(), right):
                first, second = (value(side) for side in (left, right))
                sizes = [len(side) if isinstance(side, list) else side for side in (first, second)]
                if sizes[0] * sizes[1] <= MOST_LAYERS:
                    return first * second
        raise ValueError

    try:
        return str(value(ast.parse(text[:10_000], mode="eval").body))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadInput(f"--{name.replace('_', '-')} {text[:40]} is no count, and no list of 0 and 1.") from None


def _check_batch(config: DeepSpeedConfig, args: Arguments) -> None:
    for key in ("global_batch", "micro_batch"):
        if config.keys.get(key, flagged := args.count(f"{key}_size")) != flagged:
            raise BadInput(
                f"Its flags say {key}={flagged}, and its DeepSpeed config says {config.keys[key]}. Make them agree."
            )
