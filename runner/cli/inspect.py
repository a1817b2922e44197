"""Hydra's own flags that show a config and run nothing: --cfg, --info and --hydra-help."""

from collections.abc import Sequence

from hydra._internal.utils import get_args_parser

from runner.cli.compose import Composer, hydra_app
from runner.cli.overrides import split


def inspect(words: Sequence[str]) -> int:
    parser = get_args_parser()
    flags = parser.parse_intermixed_args(words)
    name = flags.config_name or "config"
    own = ["--config-dir", flags.config_dir] if flags.config_dir else []
    typed = split([*own, *flags.overrides])
    with hydra_app() as app:
        overrides = list(map(Composer(app.config_loader).accepted, typed.overrides))
        if flags.hydra_help:
            app.hydra_help(name, parser, flags)
        elif flags.cfg:
            app.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        else:
            app.show_info(flags.info, name, overrides)
    return 0
