"""Keeps secrets out of results, logs and batch scripts. Workers import this, so it needs the standard library alone.

A secret is known by its shape, by the name of its flag, header or variable, or by being in this process's environment.
"""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal
from urllib.parse import quote

from runner.core.errors import Malformed

BLANK = "[secret]"
_SHORTEST = 8
_Span = tuple[int, int]
_Suspicion = Literal["any", "long", "random"]
"""Which values are secrets under a name: any, those of some length, or only those that look random."""

_ISSUERS = "hf|hub|huggingface|wandb|gh|github|gitlab|git|ngc|openai|anthropic|aws|azure|slack|comet|mlflow|neptune"
_OF_A_TOKENIZER = (
    "eos|bos|pad|padding|unk|sep|cls|mask|eod|eot|eop|stop|start|end|special|image|img|video|audio|vision|think"
    "|per|first|last|next|prefix|suffix|middle|split|sentinel"
)
# These search a name's words, in small letters with a space between.
_ABOUT_A_SECRET = re.compile(
    r"^(use|no|disable|enable|skip|require) |\b(path|file|dir|url|uri|name|type|env|var|sock|stdin|mode|len|length)$"
)
_SURE_NAME = re.compile(
    r"(password|passwd|passphrase|\bsecret| pwd)\b|\b(api|access|secret|private|account|license|subscription) ?key\b"
    rf"|\b({_ISSUERS}|api|auth|access|bearer|session|refresh|private|security) ?(token|key|pat)\b"
)
_LIKELY_NAME = re.compile(r"\b(token|authorization|cookie|sig|signature|pat|pass)$")
_TOKENIZERS_NAME = re.compile(rf"\b({_OF_A_TOKENIZER})\b.*\btoken$|\b(forward|backward) pass$")
_POSSIBLE_NAME = re.compile(r"\b(token|key|auth|authorization|credentials?|creds|pat|pass|login)\b")

_HINT = re.compile(r"token|key|secret|pass|pwd|auth|cookie|sig|cred|login|bearer|pat\b|pat_|@|-u |--user")
"""Most lines of a log have none of these, and are spared the slower searches."""
_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(?=[hgsxAnwyled-])(?:"
    r"hf_(?=[a-z]{0,29}[A-Z0-9]|[a-z]{30})[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|(?:glpat-|nvapi-|wandb_v1_|ya29\.|xox[abeprs]-|sk-)(?=[\w-]{0,40}?[A-Za-z0-9]{12})[\w-]{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|(?:local-|dapi)[0-9a-f]{32,}"
    r"|eyJ[\w-]{8,512}\.eyJ[\w-]{8,}\.[\w-]*|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=]*)",
    re.ASCII,
)
_VALUE = r"""[^\s"'\\,;&]{1,4096}"""
_GAP = r"""[\s,"'\\]{1,12}"""  # between two words of a command, as text or as a list
_NAMED = re.compile(
    r"""(?<![\w.-])(?P<dashes>-{0,2})(?P<name>[A-Za-z_][\w.-]{0,80})\\?["']?"""
    rf"""(?:(?P<sign>=| ?: ?| = | \.{{3,80}} )[ "'\\]{{0,4}}|{_GAP})"""
)
_NAMED_VALUE = re.compile(rf"(?:(?i:bearer|basic|token) +)?({_VALUE})")
_URL = re.compile(r"""(?:(https?)|\w)://([^\s/@:"'\\]{0,4096})(?::([^\s/@"'\\]{1,4096}))?@""")
_BEARER = re.compile(rf"\bbearer +({_VALUE})", re.IGNORECASE)
_IN_A_COMMAND = re.compile(
    rf"\b(?:curl\b[^\n|;]{{0,200}}? (?:-u|--user)[ =][\"']?[^\s:]{{0,80}}:|"
    rf"(?:(?:docker|podman|registry) login\b[^\n|;]{{0,200}}?|sshpass) -p +|"
    rf"wandb +login(?: +--[a-z-]{{1,20}}){{0,3}} +|echo +(?=\S{{1,4096}} *\|[^\n|;]{{0,80}}\blogin\b))[\"']?({_VALUE})"
)
_NO_SECRET = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|empty|dummy|auto|[01])[\]})]*|\[secret.*|\*+|[$`<{\[(|].*|--.*|-\w"
    r"|(?![A-Za-z0-9+/]{40}$)(?:~|\.{0,2})/.*|[\w./-]+\.(?:txt|json|ya?ml|pem|key|env|py|sh)|\w+://.*",
    re.DOTALL,
)
"""A switch, a reference such as $NAME, the next flag, or a path. A key of AWS's may begin with a slash."""


@functools.lru_cache(maxsize=4096)
def _suspicion(name: str) -> _Suspicion | None:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]+", " ", name.rpartition(".")[2]).strip().lower()
    if not _ABOUT_A_SECRET.search(spaced):
        if _SURE_NAME.search(spaced):
            return "any"
        if _LIKELY_NAME.search(spaced) and not _TOKENIZERS_NAME.search(spaced):
            return "long"
    return "random" if _POSSIBLE_NAME.search(spaced) and not spaced.endswith(("path", "file", "dir")) else None


def _looks_random(value: str) -> bool:
    """Words and numbers are short, or keep their letters and digits apart."""
    pieces = re.findall(r"[A-Za-z0-9]{12,}", re.sub(r"(?<=[0-9a-f]{4})-(?=[0-9a-f]{4})", "", value[:256]))
    return any(len(re.findall(r"\d[A-Za-z]|[a-z][A-Z](?![a-z]{2})", piece)) >= 2 for piece in pieces)


def _is_secret(suspicion: _Suspicion | None, value: str) -> bool:
    if not (suspicion and value) or _NO_SECRET.fullmatch(value):
        return False
    if suspicion == "long":
        return len(value) >= _SHORTEST and not re.search(r"\S \S|^\d*\.\d+$", value)
    return suspicion == "any" or _looks_random(value)


def _spans(text: str, *, typed: bool) -> Iterator[_Span]:
    """Where the secrets are. What a program printed is prose and figures, so there a name alone is not enough."""
    yield from (match.span() for match in _SHAPE.finditer(text))
    if not _HINT.search(text.lower()):
        return
    for match in _URL.finditer(text):
        if match[3] and _is_secret("any", match[3]):
            yield match.start(2), match.end(3)
        elif match[1] and not re.fullmatch(r"[\w.-]{0,11}|[a-z.-]{0,19}|[${].*", match[2]):  # too long for a user
            yield match.span(2)
    for match in _BEARER.finditer(text):
        if _is_secret("long", match[1]) and not re.fullmatch(r"[a-z]{1,14}\W?", match[1]):
            yield match.span(1)
    yield from (match.span(1) for match in _IN_A_COMMAND.finditer(text) if _is_secret("any", match[1]))
    for match in _NAMED.finditer(text):
        if (suspicion := _suspicion(match["name"])) and (value := _NAMED_VALUE.match(text, match.end())):
            given = bool(match["dashes"] or match["sign"])
            if not (given or suspicion == "any"):
                continue
            if _is_secret(suspicion if typed and given else "random", value[1]):
                yield value.span(1)


@functools.cache
def _inherited() -> list[str]:
    """The secrets among this process's variables, also as JSON and URLs spell them; the longest first."""
    secrets: set[str] = set()
    for name, value in os.environ.items():
        if _is_secret(_suspicion(name), value):
            secrets.update([value, *value.splitlines()])
        secrets.update(value[start:end] for start, end in _spans(value, typed=False))
    long = [secret for secret in secrets if len(secret) >= _SHORTEST]
    escaped = [quote(secret, safe="", errors="replace") for secret in long]
    return sorted({*long, *escaped, *(json.dumps(secret)[1:-1] for secret in long)}, key=len, reverse=True)


def scrub(text: str, *, typed: bool = False) -> str:
    """The text with its secrets blanked. `typed` is for a setting, as against what a program printed."""
    for secret in _inherited():
        text = text.replace(secret, BLANK)
    kept, done = [], 0
    for start, end in sorted(_spans(text, typed=typed)):
        if start >= done:
            kept += [text[done:start], BLANK]
        done = max(done, end)
    return "".join([*kept, text[done:]])


@functools.lru_cache(maxsize=65536)
def _blanked(key: str, text: str) -> str:
    return BLANK if _is_secret(_suspicion(key), text.strip("'\"")) else scrub(text, typed=True)


@functools.lru_cache(maxsize=65536)
def blanked_override(override: str) -> str:
    key, sign, value = override.partition("=")
    return key + sign + _blanked(key.lstrip("+~"), value)


def without_secrets(values: Any, key: str = "") -> Any:
    """Settings with their secrets blanked, for those that cannot be refused any more."""
    if isinstance(values, Mapping):
        return {name: without_secrets(value, str(name)) for name, value in values.items()}
    if isinstance(values, list):
        flags = [word if isinstance(word, str) and re.fullmatch(r"-[\w.-]+", word) else key for word in values]
        return [without_secrets(value, flag) for flag, value in zip([key, *flags], values, strict=False)]
    if isinstance(values, int) and _suspicion(key) == "any" and _is_secret("any", str(values)):
        return BLANK
    return _blanked(key, values) if isinstance(values, str) else values


def refuse_secrets(values: Any, key: str = "") -> None:
    """Settings are recorded, so none may hold a secret."""
    if isinstance(values, Mapping):
        for name, value in values.items():
            if value is not None:
                refuse_secrets(value, f"{key}.{name}" if key else str(name))
        return
    if not isinstance(values, str | int | list):
        return
    # A list is the words of one command, or lines that each are one.
    command = " ".join("|" if " " in str(word) else str(word) for word in values) if isinstance(values, list) else ""
    if without_secrets(values, key) != values or (command and _blanked("", command) != command):
        raise Malformed(
            f"{scrub(key)} looks like a secret, or holds one, and settings are recorded in the result. "
            "Export it in your shell instead: workers and Slurm jobs inherit the environment."
        )
