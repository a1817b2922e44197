"""Brings any source of data into the one form that every Megatron reads, an indexed dataset.

It runs in the worker's interpreter too, so it needs only numpy, and transformers where a tokenizer is named.
"""

import contextlib
import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from runner.core.errors import BadInput
from runner.core.locks import locked
from runner.core.paths import user_cache
from runner.engines.megatron.download import download
from runner.engines.megatron.indexed import check_indexed, write_indexed
from runner.engines.megatron.jsonl import read_texts
from runner.engines.megatron.worker_job import Data

FORMAT = 1
BYTE_VOCAB = 257
"""Each byte, and the end of a document."""
_RANDOM_SHAPE = (256, 4096)
_TEXTS_AT_ONCE = 256
_ABANDONED_S = 24 * 3600


def check_source(data: Data) -> None:
    """Refuses what can be told in a moment. It fetches nothing."""
    source = data.source or ""
    if prefix := _indexed_prefix(source):
        if data.tokenizer:
            raise BadInput(f"engine.data={source} is tokenised already. Leave engine.tokenizer out.")
        check_indexed(prefix, data.vocab)
        return
    if "://" not in source:
        if not Path(source).is_file():
            raise BadInput(
                f"engine.data={source} is neither a JSONL file nor the prefix of a .bin and an .idx. Check the path."
            )
        next(read_texts(Path(source), data.text_key, source), None)
    elif not source.lower().startswith(("http://", "https://")):
        raise BadInput(f"engine.data={source} is not an http or https URL. Download it, and give its path.")
    if not data.tokenizer:
        _check_vocab(BYTE_VOCAB, data)


def prepare(data: Data, scratch: Path) -> str:
    """The prefix of the dataset. All ranks and jobs may call this at once: one builds, and the others wait."""
    if data.source is None:
        tokens = np.random.default_rng(0).integers(data.vocab, size=_RANDOM_SHAPE)
        return _built_once(scratch / f"random-{data.vocab}", lambda prefix: write_indexed(prefix, tokens, data.vocab))
    if prefix := _indexed_prefix(data.source):
        return prefix
    source = data.source
    inputs = [FORMAT, _identity(source), data.text_key, data.tokenizer and _identity(data.tokenizer)]
    cache = data.cache or user_cache() / "meshrunner" / "data"

    def build(prefix: Path) -> None:
        path = Path(source)
        if "://" in source:
            path = prefix.with_name("download" + ".gz" * source.partition("?")[0].endswith(".gz"))
            download(source, path, data.download_limit_s)
        if not write_indexed(prefix, _tokenised(read_texts(path, data.text_key, source), data), data.vocab):
            raise BadInput(f"engine.data={source} holds no text.")
        if "://" in source:
            path.unlink()

    prefix = _built_once(Path(cache, hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]), build)
    check_indexed(prefix, data.vocab)  # another model may have built it
    return prefix


def _indexed_prefix(source: str) -> str | None:
    for prefix in (source, source.removesuffix(".bin").removesuffix(".idx")):
        if Path(f"{prefix}.idx").is_file() and Path(f"{prefix}.bin").is_file():
            return prefix
    return None


def _identity(source: str) -> list[object]:
    """It changes when a file does. A URL or a hub id is taken to keep its content."""
    path = Path(source)
    files = sorted(path.iterdir()) if path.is_dir() else [path] if path.is_file() else []
    return [source, *((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)]


def _built_once(folder: Path, build: Callable[[Path], object]) -> str:
    """The folder appears by one rename, so it is whole or absent. The lock dies with its holder."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_name(f".{folder.name}.lock")):
            if not folder.is_dir():
                _build_beside(folder, build)
    return str(folder / "tokens")


def _build_beside(folder: Path, build: Callable[[Path], object]) -> None:
    for old in folder.parent.glob(f".{folder.name}.draft-*"):  # left by a job that was killed
        with contextlib.suppress(OSError):
            if time.time() - old.stat().st_mtime > _ABANDONED_S:
                shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.draft-", dir=folder.parent) as draft:
        (built := Path(draft, "built")).mkdir()
        build(built / "tokens")
        try:
            built.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another node won, on a file system whose locks hold for one node only
                raise


def _check_vocab(needed: int, data: Data) -> None:
    if needed > data.vocab:
        source = f"engine.tokenizer={data.tokenizer}" if data.tokenizer else "Text read as bytes"
        raise BadInput(f"{source} has {needed} tokens, and arch.vocab={data.vocab}. Try arch.vocab={needed}.")


def _tokenised(texts: Iterator[str], data: Data) -> Iterator[Sequence[int]]:
    name = data.tokenizer
    if name is None:
        yield from ([*text.encode(), BYTE_VOCAB - 1] for text in texts)
        return
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        is_file = Path(name).is_file()
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=name) if is_file else AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise BadInput(f"engine.tokenizer={name} cannot be loaded: {str(error)[:200]}") from None
    _check_vocab(len(tokenizer), data)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    while batch := list(islice(texts, _TEXTS_AT_ONCE)):
        yield from (ids + end for ids in tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"])
