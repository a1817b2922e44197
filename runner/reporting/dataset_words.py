"""What there is to say of a run's dataset, beside its figures."""

from collections.abc import Mapping
from math import ceil
from typing import Any

from runner.core.examples import Epoch
from runner.reporting.console import count, figure, printable


def dataset_words(spec: Mapping[str, Any]) -> list[str]:
    """No sentences for a run that has none."""
    if recorded := spec.get("recorded"):
        return [_requests_words(spec, recorded)]
    if (epoch := Epoch.of(spec)) is None:
        return []
    examples, seq_len = spec["examples"], spec["seq_len"]
    rows, about = examples["rows"], "about " * (examples["counted"] < examples["rows"])
    source = f"`{spec['dataset_column']}`" + f" of {examples['counted']:,} rows" * bool(about)
    source += f", counted with tokenizer={spec['tokenizer']}" if spec.get("tokenizer") else ""
    steps = ceil(epoch.sequences / spec["global_batch"])
    return [
        f"The dataset has {rows:,} examples and {about}{count(examples['tokens'])} tokens (by {printable(source)}): "
        f"{figure(examples['tokens'] / rows)} on average, and {examples['longest']:,} in the longest.",
        f"An epoch is {steps:,} step{'s' * (steps > 1)} at global_batch={spec['global_batch']}. "
        + (cut_words(spec) or f"seq_len={seq_len} cuts nothing off."),
    ]


def _requests_words(spec: Mapping[str, Any], recorded: Mapping[str, Any]) -> str:
    rows, kept = recorded["rows"], recorded["kept"]
    used = f", of which {'the first' if recorded['timed'] else 'a sample of'} {kept:,} are used" * (kept < rows)
    return (
        f"The dataset has {rows:,} requests{used}: {spec['input_len']:,} tokens in and {spec['output_len']:,} out on "
        f"average, and {recorded['longest']:,} together in the longest."
    )


def cut_words(spec: Mapping[str, Any]) -> str:
    """Empty where nothing is cut off."""
    if not (examples := spec.get("examples")) or not (cut := examples["cut_rows"]):
        return ""
    about, lost = "about " * (examples["counted"] < examples["rows"]), examples["cut_tokens"] / examples["tokens"]
    return (
        f"seq_len={spec['seq_len']} cuts {about}{cut:,} of the examples short ({_percent(cut / examples['rows'])}), "
        f"which loses {_percent(lost)} of the tokens."
    )


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "under 0.1%"
