import os
import sys
import tempfile
from unittest import mock

import pytest
from commands import TRIAL_PLUGIN, Meshrunner
from hypothesis import settings

from runner.cli.compose import one_request
from runner.cli.main import main
from runner.core.point import LAUNCH_LOG
from runner.planning.space import search_space
from runner.reporting.console import console

os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
# A store that does not exist, in place of the user's own. A test that profiles names another.
os.environ["MESHRUNNER_PROFILES"] = os.path.join(tempfile.gettempdir(), f"no-profiles-{os.urandom(8).hex()}")  # noqa: PTH118
for name in ("WANDB_PROJECT", "WANDB_API_KEY", "MESHRUNNER_CONF", "COLUMNS"):
    os.environ.pop(name, None)
console.width = 200  # as in a log file, whatever the terminal


MARKS_OF_FIXTURES = {
    "engine": {"trial", "slurm_cluster", "strict_cluster", "profiled", "tracked", "built", "vllm_source"},
    "system": {"slurm_cluster", "strict_cluster", "over_ssh", "hosts", "small_disk", "refusing", "browser"},
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that have no mark")


def pytest_configure(config):
    examples = 10 if config.getoption("quick") else 50
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=examples)
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A file that is marked as a whole may take seconds to import."""
    if config.getoption("quick") and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.engine\n" in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        for mark, fixtures in MARKS_OF_FIXTURES.items():
            if fixtures & set(item.fixturenames):
                item.add_marker(mark)
    if config.getoption("quick"):
        config.option.markexpr = "not (engine or system or network)"


@pytest.fixture
def meshrunner(request, tmp_path):
    """Runs the real command in a folder of its own: `meshrunner("arch=llama", "iters=2").result`."""
    with Meshrunner(tmp_path, fork=request.config.getoption("quick")) as command:
        yield command
    if not request.node.get_closest_marker("engine"):
        assert not list(tmp_path.rglob(LAUNCH_LOG)), "This test starts an engine, so it needs the mark `engine`."


@pytest.fixture
def trial(tmp_path):
    """As `meshrunner`, with the plugin in tests/trial_plugin installed: `engine=trial` misbehaves to order."""
    with Meshrunner(tmp_path, env=TRIAL_PLUGIN) as command:
        yield command


@pytest.fixture
def in_process(tmp_path, monkeypatch, capsys):
    """Calls the command line without the cost of a process. Gives the exit code and all that was printed."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        with mock.patch.dict(os.environ), mock.patch.object(sys, "argv", ["meshrunner", *map(str, words)]):
            code = main()
        return code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def asked():
    """A plan's search space, from a command line."""
    return lambda line: search_space(one_request(line.split(), "plan")[0])


@pytest.fixture(scope="session")
def slurm_cluster():
    from slurm_cluster import Cluster

    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def on_slurm(tmp_path, slurm_cluster):
    """As `meshrunner`, on the login node of a real cluster of two nodes. Give it `launcher=slurm device=cpu`."""
    with Meshrunner(tmp_path, slurm_cluster.prefix, slurm_cluster.env | TRIAL_PLUGIN) as command:
        yield command
    slurm_cluster.reset()
