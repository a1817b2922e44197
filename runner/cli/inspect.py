"""Hydra's own flags that show a config and run nothing: --cfg, --info and --hydra-help."""

from collections.abc import Sequence

from runner.cli.app import hydra_app
from runner.cli.argv import parse_argv
from runner.cli.compose import Composer
from runner.cli.hydra_private import get_args_parser
from runner.cli.overrides import quoted
from runner.core.errors import Malformed


def inspect(argv: Sequence[str]) -> int:
    parser = get_args_parser()
    flags = parser.parse_intermixed_args(argv)
    if flags.config_path or flags.experimental_rerun:
        flag = "--config-path" if flags.config_path else "--experimental-rerun"
        raise Malformed(f"{flag} is not taken here. Name a folder of your own files with --config-dir.")
    name = flags.config_name or "config"
    line = parse_argv([*(["--config-dir", flags.config_dir] if flags.config_dir else []), *flags.overrides])
    with hydra_app() as app:
        overrides = list(map(Composer(app.config_loader).accepted, line.overrides))
        overrides += [f"++out={quoted(line.out)}"] if line.out else []
        if flags.hydra_help:
            app.hydra_help(name, parser, flags)
        elif flags.cfg:
            app.show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        else:
            app.show_info(flags.info, name, overrides)
    return 0
