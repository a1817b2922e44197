"""Our sweeper and composer must give exactly what Hydra's own do."""

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from runner.cli.app import hydra_app
from runner.cli.argv import parse_argv
from runner.cli.command_options import CommandOptions
from runner.cli.compose import Composer, resolved
from runner.cli.grid import expand

OWN_FILES = {
    "parallelism/nested.yaml": "# @package _global_\ndefaults: [fsdp, override /precision: fp16]\narch: {layers: 3}\n",
    "parallelism/linked.yaml": "# @package _global_\ndp: ${sp}\nenv: {NOTE: 'sp${sp}-${arch.name}'}\n",
    "parallelism/chosen.yaml": "# @package _global_\nenv: {NOTE: '${hydra:runtime.choices.arch}'}\n",
    "arch/wider.yaml": "defaults: [llama, _self_]\nname: wider\nffn_hidden: ${.hidden}\n",
    "experiment/mine.yaml": "# @package _global_\ndefaults: [{override /arch: gpt}]\nseed: 7\n",
    "experiment/clock.yaml": "# @package _global_\ntime_limit_s: 2h\nenv: {B: 12:00:00, C: '${seq_len}'}\n",
}
SWEEPS = [
    "arch=qwen2vl,internvl sp=1,2 precision=fp32,bf16",
    "sp=2,4 parallelism=none,nested,linked,chosen arch.layers=2,null",
    "arch=wider,llama arch.hidden=range(64,192,64) arch.vision.layers=1",
    "+experiment=mine seed=1,null env.A='1,2',x,1e3,true,-0.5",
    "dp=${sp},2 sp=1,2 engine.args={a:1},{b:[2]} +iters=3",
    "arch=glob(gpt3*) arch.typical.seq_len=choice(8,16) arch.typical=3",
    "env.A=1.10,1.1,True,true,007 seq_len=8k,1e5 +experiment=clock hardware=H100",
]


@pytest.fixture
def app(tmp_path, monkeypatch):
    for name, text in OWN_FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("MESHRUNNER_CONF", str(tmp_path))
    with hydra_app() as hydra:
        yield hydra


@pytest.mark.parametrize("sweep", SWEEPS)
def test_same_configs_in_the_same_order_as_the_basic_sweeper(app, sweep):
    loader = app.config_loader
    words = list(map(Composer(loader).accepted, parse_argv(sweep.split()).overrides))
    master = loader.load_configuration("config", words, RunMode.MULTIRUN)
    composer = Composer(loader, master)
    ours = [composer.values(point) for point in expand(words, CommandOptions(), composer)]
    theirs = []
    for point in BasicSweeper.split_arguments(OverridesParser.create(loader).parse_overrides(words), None)[0]:
        config = loader.load_sweep_config(master, point)
        HydraConfig.instance().set_config(config)
        theirs.append(
            OmegaConf.to_container(OmegaConf.masked_copy(config, list(set(config) - {"hydra"})), resolve=True)
        )
    assert ours == theirs
    assert len(ours) >= 4


def points(app, words, **controls):
    composer = Composer(app.config_loader)
    expanded = expand(list(map(composer.accepted, words.split())), CommandOptions(**controls), composer)
    return [" ".join(word.lstrip("+") for word in point) for point in expanded]


def test_paired_values_move_together(app):
    assert points(app, "tp=1,2 seed=0,1 pp=4,2", paired=["tp", "pp"]) == [
        "tp=1 pp=4 seed=0",
        "tp=1 pp=4 seed=1",
        "tp=2 pp=2 seed=0",
        "tp=2 pp=2 seed=1",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "- {arch: gpt, tp: 2}\n- tp: 4\n  env: {A: 'x, y'}\n",
        "\ufeff# mine\r\npoints:\r\n\r\n  - {arch: GPT, tp: 2}\r\n  -\r\n  - {tp: 4, env.A: 'x, y'}\r\n",
    ],
)
def test_listed_points_cross_the_grid_and_win_over_fixed_values(app, tmp_path, text):
    (tmp_path / "points.yaml").write_text(text)
    assert points(app, "seed=0,1 tp=8", points=str(tmp_path / "points.yaml")) == [
        "seed=0 tp=2 arch=gpt",
        "seed=0 tp=4 env.A='x, y'",
        "seed=1 tp=2 arch=gpt",
        "seed=1 tp=4 env.A='x, y'",
    ]


@pytest.mark.parametrize("path", ["/a b/é's (1)/config.json", "~/x=y", "a\\b", "https://host/a?b=c&d"])
def test_a_path_that_hydra_would_refuse_arrives_whole(app, path):
    composer = Composer(app.config_loader)
    words = list(map(composer.accepted, parse_argv([f"arch.source={path}"]).overrides))
    assert composer.values(words)["arch"]["source"] == path


@pytest.mark.parametrize(
    "line",
    [
        "arch=qwen2vl-7b hardware=gb200 precision=fp8 ++arch.vision.layers=2",
        "arch=hf arch=deepseek-v3 engine=vllm parallelism=3d hardware=detect",
        "hardware=mi300x launcher=slurm ~parallelism",
    ],
)
def test_shipped_presets_are_laid_over_as_hydra_would_compose_them(line):
    with hydra_app() as hydra:
        composer = Composer(hydra.config_loader)
        assert repr(composer.values(line.split())) == repr(resolved(composer.through_hydra(line.split())))
