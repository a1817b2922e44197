"""The arguments that Megatron lists as it starts, and the config that DeepSpeed lists after them."""

import re
from dataclasses import dataclass, field

MARKS = (" ...", '    "', "padded vocab")
NAME_AND_DOTS = 48
"""Characters, in `_print_args` of Megatron's arguments.py."""
_ARGUMENT = re.compile(r"(?:^|(\s?)\s)(\w+) (\.{3,}) (\S.*)")
_LONG_NAME = re.compile(rf"  (\w{{{NAME_AND_DOTS - 2},200}}) \.{{0,2}} (?=\S)")
_VOCAB = re.compile(r"padded vocab \(size: (\d+)\)")
_JSON_ENTRY = re.compile(r'    "(\w+)": "?([^",]*)')
_FIELD = re.compile(r"\b(\w+)=(?:\w+\(device=(?:<[\w.]+: )?)?'?([\w.-]+)")
"""Of a pydantic model. One that says where to offload to gives its device."""


def with_all_dots(block: str) -> str:
    """A long name leaves room for too few dots to mark its line."""
    return _LONG_NAME.sub(r"  \1 ... ", block) if "arguments -" in block else block


@dataclass
class Listing:
    """All in lower case. The first value of a name counts."""

    arguments: dict[str, str] = field(default_factory=dict)
    strays: set[str] = field(default_factory=set)
    """Those of `arguments` that were not laid out as Megatron's are, as in DeepSpeed's report on its installation."""
    deepspeed_config: dict[str, str] = field(default_factory=dict)
    """By the last part of each name."""
    _section: str = ""

    def take(self, line: str) -> bool:
        """Whether the line can be nothing but a part of a listing."""
        if " ..." in line and (argument := _ARGUMENT.search(line)):
            indent, name, dots, value = argument.groups()
            if "config.py" in line:
                self._take_of_deepspeed(name, value.strip())
            elif (aligned := len(name + dots) >= NAME_AND_DOTS) or len(dots) > 3:  # three dots are prose
                self._take_argument(name, value.strip(), stray=not (aligned or indent))
        elif "padded vocab" in line and (vocab := _VOCAB.search(line)):
            self.arguments["vocab_size"] = vocab[1]
        else:
            if self.deepspeed_config and (entry := _JSON_ENTRY.search(line)):  # or it may be a report of an error
                self._take_of_json(entry[1], entry[2].strip())
            return False
        return True

    def _take_argument(self, name: str, value: str, *, stray: bool) -> None:
        if name not in self.arguments or (name in self.strays and not stray):
            self.arguments[name] = value
            (self.strays.add if stray else self.strays.discard)(name)

    def _take_of_deepspeed(self, name: str, value: str) -> None:
        if name == "zero_optimization_stage":  # DeepSpeed's other names clash with Megatron's, as `world_size` does
            self.arguments.setdefault(name, value)
        for part, setting in ((name, value), *_FIELD.findall(value[:10_000])):
            self.deepspeed_config.setdefault(part, setting)

    def _take_of_json(self, name: str, value: str) -> None:
        if value == "{":
            self._section = name
        else:
            self.deepspeed_config.setdefault(self._section if name == "device" else name, value.replace("null", "none"))
