"""Option types for what users type as a command line or a path."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator


def _as_words(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise ValueError(f"{value[:80]} cannot be split into words: {str(error).lower()}.") from None
    if not isinstance(value, list):
        return value
    if any("\0" in word for word in value if isinstance(word, str)):
        raise ValueError("A command's argument cannot hold a NUL character.")
    return value


def absolute(path: str) -> str:
    """Workers start in another folder than the command did."""
    return str(Path(path).expanduser().absolute())


Words = Annotated[list[str], BeforeValidator(_as_words)]
"""A list of arguments, or one text that is split at spaces outside quotes. No shell ever sees them."""
AbsolutePath = Annotated[str, AfterValidator(absolute)]
