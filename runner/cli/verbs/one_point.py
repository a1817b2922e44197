"""The start of a verb that takes the overrides of a single run."""

from runner.cli.command_options import CommandOptions
from runner.cli.compose import one_request
from runner.cli.overrides import parse, split
from runner.cli.verbs.parser import parser_for
from runner.core.errors import BadInput
from runner.resolve.request import Request


def showed_help(verb: str, words: list[str], *, overrides: str, epilog: str) -> bool:
    """Prints the verb's help, if that is what the words ask for."""
    if not {"-h", "--help"} & set(words):
        return False
    parser = parser_for(verb)
    parser.add_argument("OVERRIDES", nargs="*", help=overrides)
    parser.epilog = epilog
    parser.print_help()
    return True


def unswept_request(verb: str, words: list[str], *, way_out: str) -> tuple[Request, CommandOptions]:
    """Refuses what makes a sweep. `way_out` is for a key with several values, since -m is none here."""
    if several := [word for word in split(words).overrides if parse(word).is_sweep_override()]:
        raise BadInput(f"{several[0]} has several values. {way_out}")
    request, controls = one_request(words, verb)
    controls.refuse_all_but("dry_run", verb=verb)
    return request, controls
