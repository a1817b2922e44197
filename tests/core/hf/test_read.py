import csv
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from runner import api
from runner.core.errors import BadInput
from runner.core.hf import load, read, read_model, to_config
from runner.core.hf.shape import MTP_LAYERS, UNKNOWN_KEYS
from runner.core.model import Model
from runner.core.parameters import count

CONFIGS = Path(__file__).parents[4] / "shared" / "hf-configs"
needs_configs = pytest.mark.skipif(not CONFIGS.exists(), reason="the published configs are not here")
GPT2, GPT2_PARAMETERS = {"model_type": "gpt2"}, 124_439_808


def described(config, **edits):
    """What `read_model` gives, without the second that its process takes to start."""
    return read.from_config(load.describable(config), edits)


@needs_configs
def test_published_configs_have_the_parameters_that_transformers_counts():
    rows = list(csv.DictReader((CONFIGS / "parameters.tsv").read_text().splitlines(), delimiter="\t"))
    models = {row["file"]: described(load.parse(CONFIGS / row["file"])) for row in rows}
    assert [name for name, model in models.items() if UNKNOWN_KEYS in model.hf_config] == []
    counted = {name: count(model).total for name, model in models.items()}
    # InternVL2-2B has no count there; its name gives its size, and the tower adds 0.3 billion to 1.9.
    assert counted.pop("internvl2-2b.json") == pytest.approx(2.2e9, rel=0.01)
    expected = {row["file"]: int(row["total_parameters"]) for row in rows if row["total_parameters"]}
    assert counted == expected


def test_a_folder_is_read_and_repeats_without_its_file(tmp_path):
    folder = tmp_path / "my model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(GPT2, indent=1), encoding="utf-8-sig", newline="\r\n")
    model = read_model({"name": "hf", "source": str(folder)})
    assert (model.name, model.small, count(model).total) == ("my model", False, GPT2_PARAMETERS)
    assert read_model({"name": "hf", "source": str(folder), "layers": 3}).layers == 3

    (folder / "config.json").unlink()
    assert read_model(json.loads(model.model_dump_json())) == model


def test_a_checkpoints_own_code_and_quantisation_are_not_built():
    awq = {"quant_method": "awq", "bits": 4}
    model = described({"model_type": "llama", "auto_map": {"AutoConfig": "a.B"}, "quantization_config": awq})
    config = to_config(model)
    assert model.hf_config["quantization_config"] == awq
    assert not {"auto_map", "quantization_config"} & set(config)
    assert config["architectures"] == ["LlamaForCausalLM"]


def test_a_config_is_read_as_the_architecture_that_it_names():
    fork = {"model_type": "a_fork", "architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": 384}
    model = described(fork)
    assert (model.family, model.experts, model.kv_lora_rank) == ("deepseek_v3", 384, 512)
    assert not any(model.hf_config.get(key) for key in MTP_LAYERS)


def test_a_classifier_is_read_only_for_a_role_that_scores(tmp_path):
    path = tmp_path / "scorer.json"
    path.write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}))
    job = {"workload": "rlhf", "arch": "llama2-7b", "hardware": "h100-80gb", "gpus": 32, "tp": 8}
    assert api.estimate(f"roles.reward.source={path}", **job)["step_time_s"] == api.estimate(**job)["step_time_s"]
    with pytest.raises(BadInput, match=r"roles\.reference\.source=.*LlamaForSequenceClassification"):
        api.estimate(f"roles.reference.source={path}", **job)


def test_dense_layers_among_those_of_experts_keep_their_places():
    model = described({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, layers=5)
    assert (model.mlp_letters, to_config(model)["mlp_only_layers"]) == ("PEPEP", [0, 2, 4])


def test_a_sparse_model_is_written_as_vllm_reads_it():
    config = to_config(described({"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"] * 39}, layers=4))
    assert (config["index_topk_pattern"], "layer_types" in config) == ("FSFS", False)


def test_fewer_layers_keep_the_pattern_of_windows():
    model = described({"model_type": "gemma3_text"}, layers=12)
    assert model.window_layers == 10
    assert to_config(model)["layer_types"] == (["sliding_attention"] * 5 + ["full_attention"]) * 2


def test_only_dense_layers_are_left_of_a_very_short_deepseek():
    model = described({"model_type": "deepseek_v3"}, layers=2)
    assert (model.experts, to_config(model)["first_k_dense_replace"]) == (0, 2)


def test_the_width_of_a_head_follows_an_edit():
    model = described({"model_type": "llama"}, hidden=1024)
    assert model.head_dim == to_config(model)["head_dim"] == 32


def test_an_edit_that_cannot_be_built_can_still_be_estimated():
    model = described(GPT2, kv_heads=2)
    assert count(model).total < GPT2_PARAMETERS
    with pytest.raises(BadInput, match="kv_heads=2 cannot be built"):
        to_config(model)


def test_a_tower_gets_a_whole_number_of_tiles():
    model = described({"model_type": "llava"}, vision={"layers": 2})
    assert (model.vision.layers, model.vision.hidden, model.typical.visual_tokens) == (2, 1024, 576)
    assert Model.parse(model.model_dump()) == model


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "rwkv"}, "this rwkv model cannot be described: it has a recurrent mixer that is neither"),
        ({"model_type": "chatglm", "auto_map": {"AutoConfig": "a.B"}}, "own code is never run"),
        ({"model_type": "llama", "architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"model_type": "llava", "architectures": ["LlavaLlamaForCausalLM"]}, "LlavaLlamaForCausalLM"),
        ({"model_type": "llava", "text_config": {"model_type": "rwkv"}}, "its decoder is a rwkv"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention=True"),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ({"model_type": "opt", "word_embed_proj_dim": 512}, "embedding is not as wide"),
        ({"model_type": "llama", "hidden_size": "4096"}, "not a valid config of a llama model.*hidden_size"),
    ],
)
def test_what_cannot_be_described_is_refused_by_name(config, message):
    with pytest.raises(BadInput, match=message):
        described(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"model_type": "llama",}', "line 1 column 24"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "no model_type"),
        ('{"model_type": "qwen2", "num_hidden_layers": 1000000000}', "over the limit of 4096"),
        (" " * (load.LARGEST_CONFIG_BYTES + 1), "over 4 MiB"),
    ],
    ids=["empty", "comma", "nested", "list", "deep", "large"],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        load.parse(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        ({"source": None}, "arch=hf needs a model"),
        ({"source": "a.json", "small": True}, "never a small preset"),
        ({"source": "absent/config.json"}, "arch.source=absent/config.json: there is no such file"),
        ({"source": str(Path(__file__).parent)}, "config.json cannot be read: No such file"),
    ],
)
def test_a_source_that_is_not_there_is_refused(arch, message):
    with pytest.raises(BadInput, match=message):
        read_model({"name": "hf", **arch})


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if "/slow/" in self.path:
            time.sleep(2)
            return
        found = self.path.endswith("/config.json") and self.path.startswith("/team/gpt/resolve/")
        self.send_response(200 if found else 404)
        if found:
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", '"1"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound" if self.path.startswith("/team/gpt/") else "RepoNotFound")
        self.send_header("Content-Length", str(len(json.dumps(GPT2))))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(json.dumps(GPT2).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()


def test_a_hub_id_is_fetched(hub):
    model = read_model({"name": "hf", "source": "team/gpt"})
    assert (model.name, count(model).total) == ("gpt", GPT2_PARAMETERS)


def test_a_model_that_the_hub_lacks_is_refused(hub):
    with pytest.raises(BadInput, match="nor such a model on the hub"):
        read_model({"name": "hf", "source": "team/absent"})


def test_a_hub_that_is_down_is_told_from_a_missing_model(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(BadInput, match="the hub cannot be reached"):
        read_model({"name": "hf", "source": "team/other"})


def test_a_silent_hub_is_not_waited_for(hub, monkeypatch):
    monkeypatch.setattr(read, "LOAD_LIMIT_S", 1)
    with pytest.raises(BadInput, match="no answer in 1 s"):
        read_model({"name": "hf", "source": "team/slow"})
