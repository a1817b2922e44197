import json
import time

import pytest
from made_up_secrets import made_up

from runner.core import secrets
from runner.core.errors import BadInput
from runner.core.secrets import refuse_secrets, scrub, without_secrets

PLAIN = "open" + "sesame"
RANDOM = made_up()
HEX = made_up(40, "0123456789abcdef")
SHAPES = [
    *(prefix + made_up(36) for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-", "nvapi-", "xoxb-")),
    "AKIA" + made_up(16, "ABCDEFGH234567"),
    f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
]


@pytest.mark.parametrize("secret", [PLAIN, RANDOM, HEX])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((f"env.{name}", "@") for name in ("WANDB_API_KEY", "WANDB_KEY", "HF_TOKEN_READ", "GITHUB_PAT", "PGPASSWORD")),
        *((f"env.{name}", "@") for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "OUR_SERVICE_TOKEN")),
        ("engine.args.hf_token", "@"),
        ("engine.args", {"apiKey": "@"}),
        ("launcher.sbatch", {"export": "ALL,HF_TOKEN=@"}),
        ("launcher.setup", ["module load cuda", "export HF_TOKEN='@'"]),
        ("launcher.setup", ["wandb login --relogin @"]),
        ("launcher.setup", ["echo @ | docker login --password-stdin"]),
        ("launcher.setup", ["curl -s -u me:@ localhost"]),
        ("launcher.srun_args", ["--export=ALL,WANDB_KEY=@"]),
        ("engine.argv", "train --hf_token @ --tp 2"),
        ("engine.argv", "train --api-key=@"),
        ("engine.argv", "train --token '@'"),
        ("engine.argv", "train hub.access_token=@"),
        ("engine.argv", "[train,--api-key,@]"),
        ("engine.argv", ["train", "--api-key", "@"]),
        ("engine.argv", """train --config '{"api_key": "@"}'"""),
        ("engine.argv", ["fetch", "-H", "Authorization: Bearer @"]),
        ("engine.argv", "fetch -H 'X-Api-Key: @'"),
        ("engine.extra_args", "--data s3://bucket/x?X-Amz-Signature=@&part=1"),
        ("engine.data", "https://me:@\0host/data.jsonl"),
    ],
)
def test_a_secret_is_known_by_its_name_and_refused_without_being_repeated(key, value, secret):
    value = json.loads(json.dumps(value).replace("@", secret).replace("\\u0000", "@"))
    with pytest.raises(BadInput, match=f"^{key}.* looks like a secret") as refusal:
        refuse_secrets(value, key)
    assert secret not in str(refusal.value)
    assert secret not in json.dumps(without_secrets(value, key))


@pytest.mark.parametrize(
    "text",
    [
        *SHAPES,
        f"https://{HEX}@host/repo.git",
        f"https://{RANDOM}:x-oauth-basic@host",
        f"-H Bearer {RANDOM}",
        f"--service-key {RANDOM}",
        f"aws configure set aws_secret_access_key {RANDOM}",
        f"  hf_token ............ {RANDOM}",
    ],
    ids=range(len(SHAPES) + 6),
)
def test_a_secret_is_known_by_its_shape_in_a_setting_and_in_a_log(text):
    with pytest.raises(BadInput, match="looks like a secret"):
        refuse_secrets({"tags": [f"with {text}"]})
    blanked = json.loads(scrub(json.dumps({"message": f'got "{text}" here'})))["message"]
    assert "[secret]" in blanked
    assert not any(secret in blanked for secret in (*SHAPES, HEX, RANDOM))


@pytest.mark.parametrize(
    "values",
    [
        {"env": {"PAD_TOKEN": "eos", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}},
        {"env": {"HF_TOKEN_PATH": "/x/y", "API_KEY_FILE": "keys/mine", "OPENAI_API_KEY": "EMPTY", "COMMIT": HEX}},
        {"env": {"HF_TOKEN": "'${oc.env:HF_TOKEN}'", "EOS_TOKEN": "end_of_turn", "SSH_KEY": "~/.ssh/id_ed25519"}},
        {
            "text_key": "input_ids",
            "max_num_batched_tokens": "8192",
            "eos_token_id": 128001,
            "key": "MixtralForCausalLM",
        },
        {"argv": "train --eos_token=x --pad-token '<|endoftext|>' --image_token IMG_CONTEXT --max-tokens 12345678"},
        {"argv": "--tokenizer-type HuggingFaceTokenizer --moe-token-dispatcher-type alltoall --json-key text_field"},
        {"argv": ["train", "--use_auth_token", "data/train", "--calculate-per-token-loss", "--hf-token", "--tp", 2]},
        {"argv": f"train --revision {HEX} --cache-key llama3-8b-tp2-pp4 --token-budget 1000000000 hf_checkpoint_dir"},
        {"setup": ["git clone ssh://git@host/r", "git clone https://alice@host/r", "pip install sk-learn-extras"]},
        {
            "setup": [
                "export HF_TOKEN=$(cat ~/t)",
                'hf auth login --token "$HF_TOKEN"',
                "wandb login $KEY",
                "mkdir -p x",
            ]
        },
        {"setup": ["curl -H 'Authorization: Bearer $TOKEN' https://me:${PASSWORD}@host", "echo no token found"]},
        {"patterns": {"ttft_ms": r"first token: ([\d.]+) ms", "rate": r"token: (\d+\.\d+)", "x": r"token=\s*(\S+)"}},
    ],
)
def test_ordinary_words_pass(values):
    refuse_secrets(values)


def test_figures_and_prose_in_a_log_stay_as_they_are():
    line = f'{{"step_time_s": 0.1, "token": 123456789012345, "api_key": null}} Invalid token: expected at {HEX}'
    assert scrub(line) == line


def test_an_inherited_secret_is_blanked_however_it_is_spelled(monkeypatch):
    quoted = f'{PLAIN}"/{PLAIN}'
    for name, value in {
        "HF_TOKEN_READ": quoted,
        "PIP_INDEX_URL": f"https://{HEX}@host",
        "PAD_TOKEN": "end_of_text",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(secrets, "_inherited", secrets._inherited.__wrapped__)
    assert scrub(f"{quoted} {json.dumps(quoted)} {HEX} end_of_text") == '[secret] "[secret]" [secret] end_of_text'


@pytest.mark.parametrize("piece", ["token=", "a", "://a:", "sk-", "login ", "echo key", "eyJ-", "key: a1.", "curl -u "])
def test_a_long_line_takes_little_time(piece):
    started = time.process_time()
    scrub(f"key @ {piece * (2**16 // len(piece))}")
    assert time.process_time() - started < 2
