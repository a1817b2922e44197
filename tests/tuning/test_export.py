import json
import shlex
import subprocess

import pytest
from estimate_specs import spec_of

from runner.core.result import Result
from runner.engines.base import default_interpreter
from runner.tuning.export import export

ASK_VLLM = """
import json, sys
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
print(json.dumps(vars(AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(sys.argv[1:])), default=str))
"""


def exported(spec, folder):
    names = export(Result(status="ok", spec=spec.model_dump(mode="json")), folder)
    return [(folder / name).read_text() for name in names]


def test_megatron_gets_the_layout_as_flags(tmp_path):
    layout = {"gpus": 32, "tp": 4, "pp": 2, "micro_batch": 2, "global_batch": 64, "zero": 1}
    (flags,) = exported(spec_of("llama3-8b", engine={"name": "megatron"}, **layout), tmp_path)
    for words in (
        *("--tensor-model-parallel-size 4", "--pipeline-model-parallel-size 2", "--use-distributed-optimizer"),
        *("--micro-batch-size 2", "--global-batch-size 64"),
    ):
        assert f"{words} " in flags


@pytest.mark.engine
def test_vllm_reads_its_arguments_and_would_serve_real_weights(tmp_path):
    engine = {"name": "vllm", "kv_precision": "fp8", "args": {"gpu_memory_utilization": 0.8}}
    (text,) = exported(spec_of("llama3-8b", engine=engine, tp=2, batch=48), tmp_path)
    ask = [default_interpreter("vllm"), "-c", ASK_VLLM, *shlex.split(text)]
    read = json.loads(subprocess.run(ask, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    wanted = {"tensor_parallel_size": 2, "max_num_seqs": 48, "kv_cache_dtype": "fp8", "gpu_memory_utilization": 0.8}
    wanted |= {"load_format": "auto", "skip_tokenizer_init": False, "dtype": "bfloat16"}
    assert {name: read[name] for name in wanted} == wanted
