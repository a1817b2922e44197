"""A file becomes lengths, or a clear error that holds none of its text."""

import ast
import functools
import importlib.util
import itertools
import math
from pathlib import Path

import pytest
from dataset_files import FORMATS, ragged, spec_on, word_tokenizer, write

from runner.core.batches import Document, decode
from runner.core.errors import BadInput
from runner.datasets import census, files, pixels, tokenizer

PRIVATE = "Mrs Quillfeather's diagnosis"


def documents(spec):
    return list(decode(spec.examples.sample)[0])


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return word_tokenizer(tmp_path_factory.mktemp("words") / "tokenizer")


@pytest.fixture
def in_this_process(monkeypatch):
    """The tokenizer's own process takes seconds to start."""
    monkeypatch.setattr(census, "count_tokens", tokenizer._counts)


def test_the_same_lengths_are_the_same_work_in_any_format_and_order(tmp_path):
    lengths = ragged(9000)
    specs = [spec_on(write(tmp_path / f"a.{form}", lengths), seq_len=2048) for form in FORMATS]
    specs.append(spec_on(write(tmp_path / "b.csv", lengths[::-1]), seq_len=2048))
    assert len({(spec.dataset_digest, spec.examples) for spec in specs}) == 1
    examples, cut = specs[0].examples, [length - 2048 for length in lengths if length > 2048]
    assert (examples.rows, examples.tokens, examples.longest) == (9000, sum(lengths), max(lengths))
    assert (examples.cut_rows, examples.cut_tokens) == (len(cut), sum(cut))
    assert len(examples.sample) < 4000


@pytest.mark.parametrize("above", ["Lengths of January\n\n", "sep=;\n", "Lengths;\nExported;2027-01-02\n;\n"])
def test_a_title_above_the_header_changes_nothing(tmp_path, above):
    for name, title in (("plain.csv", ""), ("titled.csv", above)):
        (tmp_path / name).write_text(f"{title}id;Length\na;50\nb;70\n")
    assert spec_on(tmp_path / "titled.csv").examples == spec_on(tmp_path / "plain.csv").examples


def test_a_changed_file_is_other_work(tmp_path):
    before = spec_on(path := write(tmp_path / "a.csv", [5, 6, 7]))
    assert spec_on(write(path, [5, 6, 70])).dataset_digest != before.dataset_digest
    with pytest.raises(BadInput, match="has changed"):
        spec_on(path, dataset_digest=before.dataset_digest)


def chat(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[turn % 2], content: text} for turn, text in enumerate(texts)]


TEXT_ROWS = {
    "plain": ({"text": "a b\nc, d"}, 5),
    "messages": ({"messages": chat("a b", "c", "d", "a a a")}, 7 + 12),
    "parts": ({"messages": chat([{"type": "text", "text": "a b"}], [{"type": "text", "text": "c"}])}, 3 + 6),
    "sharegpt": ({"conversations": chat("a", "b c", role="from", content="value", names=("human", "gpt"))}, 3 + 6),
    "completion": ({"prompt": "a b c", "completion": "d"}, 4 + 6),
    "chat completion": ({"prompt": chat("a"), "completion": [{"role": "assistant", "content": "b"}]}, 2 + 6),
    "alpaca": ({"instruction": "a b", "input": "c", "output": "d d", "system": "a"}, 6 + 9),
    "a question's context": ({"question": "a b", "context": "c c c", "answer": "d"}, 6 + 6),
    "an answer in JSON": ({"prompt": "[1]", "completion": '[{"a": 1}]'}, 3 + 6),
    "ids": ({"input_ids": [4, 5, 6], "text": "a"}, 3),
    "requests": ({"input_len": 30, "output_len": 12}, 42),
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("kind", TEXT_ROWS)
def test_each_form_is_counted_with_the_chat_template(tmp_path, words, in_this_process, kind, form):
    row, tokens = TEXT_ROWS[kind]
    assert documents(spec_on(write(tmp_path / f"a.{form}", [row] * 2), tokenizer=words)) == [Document(tokens)] * 2


@pytest.mark.parametrize("form", FORMATS)
def test_a_large_file_of_text_is_sampled_with_its_longest_row(tmp_path, words, in_this_process, monkeypatch, form):
    monkeypatch.setattr(census, "SAMPLE_ROWS", 200)
    lengths = ragged(3000, median=30)
    path = write(tmp_path / f"a.{form}", [{"messages": chat("a " * length)} for length in lengths])
    first, other = (spec_on(path, tokenizer=words, seed=seed) for seed in (0, 1))
    assert (first.examples.rows, first.examples.counted, first.examples.longest) == (3000, 264, max(lengths) + 3)
    assert first.examples.tokens == pytest.approx(sum(lengths) + 9000, rel=0.005)
    assert first.dataset_digest != other.dataset_digest
    files._READ.clear()
    assert spec_on(path, tokenizer=words).examples == first.examples


def test_a_column_can_be_named(tmp_path, words, in_this_process):
    path = write(tmp_path / "a.csv", [{"n": 9, "q": "a", "r": "b b"}])
    for column, tokens in {"n": 9, "r": 3, "q+r": 9}.items():
        assert spec_on(path, dataset_column=column, tokenizer=words).examples.tokens == tokens


def test_the_text_reaches_no_file_and_no_message(tmp_path, words, in_process):
    job = "engine=estimator", "arch=qwen3-8b", "hardware=a100-80gb", f"tokenizer={words}"
    path = write(tmp_path / "a.jsonl", [{"messages": chat(PRIVATE, "a")}])
    code, said = in_process(*job, f"dataset={path}", "out=run")
    assert code == 0 and "1 examples and 10 tokens" in said
    write(path, [{"messages": chat("a")}, {"messages": chat(PRIVATE, names=("robot",))}])
    code, refused = in_process(*job, f"dataset={path}", "out=other")
    assert code == 2 and "line 2: the chat template refuses" in refused
    stored = [file.read_text() for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert stored and not any("Quillfeather" in text for text in (said, refused, *stored))


@pytest.mark.parametrize(
    ("source", "told"),
    [(None, "names no tokenizer"), ("/no/such/folder", "no such folder"), ("made/up", "hub cannot be reached")],
)
def test_a_tokenizer_that_cannot_be_had_is_told(tmp_path, monkeypatch, source, told):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(BadInput, match=f"{told}.*Give tokenizer="):
        spec_on(write(tmp_path / "a.jsonl", [{"text": "a"}]), arch="llama", tokenizer=source)


def test_a_config_alone_is_no_tokenizer_and_chats_need_a_template(tmp_path, in_this_process):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(BadInput, match=r"no tokenizer files|cannot be loaded"):
        spec_on(write(tmp_path / "a.jsonl", [{"text": "a"}]), tokenizer=str(tmp_path))
    base = word_tokenizer(tmp_path / "base", template=None)
    assert (
        spec_on(write(tmp_path / "b.csv", [{"prompt": "a ", "completion": "b"}]), tokenizer=base).examples.tokens == 3
    )
    with pytest.raises(BadInput, match="no chat template"):
        spec_on(write(tmp_path / "c.jsonl", [{"messages": chat("a", "b")}]), tokenizer=base)


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.csv", "length\n", "no rows"),
        ("a.txt", "5\n", "must end in"),
        ("a.json", '[{"length": 5}]', "one JSON array"),
        ("a.jsonl", '{"size": 5, "id": 1}\n', "only size, id.*dataset_column=NAME"),
        ("a.csv", f"{PRIVATE}\nmore\n", "no column of lengths or text\\. "),
        ("a.jsonl", f'{{"length": 5}}\n\n{PRIVATE}\n', "line 3: it is not a JSON object"),
        ("a.jsonl", f'{{"length": 5}}\n{{"length": "{PRIVATE}"}}\n', "line 2: `length` is missing or is not a number"),
        ("a.jsonl", '{"length": 5}\n' * 999 + "{}\n", "line 1,000: `length` is missing"),
        ("a.jsonl", '{"length": 5}\n{"length": -1}\n', "line 2: `length` is -1"),
        ("a.csv", "length\n5\n2.5\n", "row 2 below the header: `length` is 2.5"),
        ("a.csv", "id,kind,body\n1,text,a\n2,text,b\n", "no column of lengths or text, only id, kind, body"),
        ("a.csv", "Title\nlength,id\n5,a\n6,b,c\n", "row 2 below the header: it has 3 cells"),
        ("a.csv", "length\n5\n0\n", "row 2 below the header: it has no tokens"),
        ("a.csv", "length\n5\n2.000\n", "thousands"),
        ("a.csv", f"length,id\n5,a\n6,{PRIVATE},b\n", "row 2 below the header: it has 3 cells"),
        ("a.csv", "length\n" + "5\n" * 6 + "30\n", "row 7 below the header: it is the sum"),
        ("a.jsonl", '{"length": 5}\n' * 999 + '{"length": 5, "image": "a.png"}', "line 1,000: it has an image"),
        ("a.csv", "length,length\n5,6\n", "two columns"),
        ("a.csv", "length\n5\n".encode("utf-16"), "not UTF-8"),
        ("a.parquet", PRIVATE, "not Parquet"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "a"}\n', "line 2: `text` is missing"),
        ("a.jsonl", f'{{"messages": "{PRIVATE}"}}\n', "line 1: `messages` is not a list"),
        ("a.jsonl", f'{{"messages": [{{"says": "{PRIVATE}"}}]}}\n', "line 1: a message needs `role`"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n', "no column of lengths or text"),
        ("a.jsonl", '{"length": 5, "image_sizes": [[9, 9]]}\n', "no vision tower"),
    ],
)
def test_bad_input_is_told_by_its_place(tmp_path, name, content, told):
    (tmp_path / name).write_bytes(content if type(content) is bytes else content.encode())
    with pytest.raises(BadInput, match=told) as refusal:
        spec_on(tmp_path / name)
    assert "Quillfeather" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeff\r\nid;"Length"\r\n1; 5 \r\n\r\n2;7.0\r\n;\r\n'),
        ("a.csv", "length\n5\n  \n\t\n7\n"),
        ("a.csv", "id, length\n1, 5\n , \n2, 7\n"),
        ("a.jsonl", f'{" " * 20}\n {{"length": 5}}\n{" " * 20}\n{{"length": 7}}\n\t\t{" " * 20}'),
        ("a.tsv", "num tokens\tid\n5\ta,b\n7\tc"),
        ("a.jsonl", '\ufeff{"length": 5}\r\n  \r\n{"length": "7"}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert documents(spec_on(tmp_path / name)) == [Document(5), Document(7)]


@pytest.mark.parametrize("form", FORMATS)
def test_limits_of_size_are_kept(tmp_path, monkeypatch, form):
    monkeypatch.setattr(files, "MOST_ROWS", 10)
    with pytest.raises(BadInput, match="more than 10 rows"):
        spec_on(path := write(tmp_path / f"a.{form}", [5] * 11))
    with path.open("wb") as file:
        file.truncate(33 << 30)
    with pytest.raises(BadInput, match="larger than 32 GiB"):
        spec_on(path)


@pytest.mark.parametrize("form", FORMATS)
def test_images_count_by_their_sizes(tmp_path, form):
    rows = [{"length": 10, "image_sizes": [[560, 280], [30, 30]]}, {"length": 20, "image_sizes": []}]
    path = write(tmp_path / f"a.{form}", rows)
    assert documents(spec_on(path, "qwen2vl-7b")) == [Document(20), Document(214, (200, 4))]
    assert documents(spec_on(path, "internvl3-8b"))[1] == Document(10 + 4 * 256, (256,) * 4)
    assert documents(spec_on(path, "qwen2vl-7b", visual_tokens=7))[1] == Document(24, (7, 7))
    assert documents(spec_on(path, visual_tokens=0)) == [Document(10), Document(20)]
    assert spec_on(path, "qwen2vl-7b", seq_len=202).examples.cut_tokens == 12


def test_an_image_of_no_size_is_not_dropped(tmp_path):
    with pytest.raises(BadInput, match=r"no stated size.*visual_tokens=N"):
        spec_on(write(tmp_path / "a.jsonl", [{"length": 5, "image": "cat.png"}]), "qwen2vl-7b")


def functions_of(module):
    """Without importing it, which needs Pillow."""
    path = Path(importlib.util.find_spec("transformers").origin).parent / "models" / f"{module}.py"
    functions = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    names = {"math": math, "lru_cache": functools.lru_cache}
    exec(compile(ast.Module(functions, []), path, "exec"), names)
    return names


def test_images_are_resized_as_transformers_does():
    smart_resize = functions_of("qwen2_vl/image_processing_qwen2_vl")["smart_resize"]
    get_optimal_tiled_canvas = functions_of("got_ocr2/image_processing_got_ocr2")["get_optimal_tiled_canvas"]
    for width, height in itertools.product((30, 41, 224, 448, 500, 896, 1080, 1920, 5000), repeat=2):
        rows, columns = smart_resize(height, width, 28, 56 * 56, 12_845_056)
        assert pixels._resized(width, height, 28) == rows * columns // 28**2
        across, down = get_optimal_tiled_canvas((height, width), (448, 448), 1, 12)
        assert pixels._tiles(width, height, 448) == across * down + (across * down > 1)


def test_defaults_cut_nothing_that_the_context_holds(tmp_path):
    spec = spec_on(path := write(tmp_path / "a.csv", [300] * 500 + [1000]), gpus=4)
    assert (spec.seq_len, spec.global_batch, spec.micro_batch, spec.examples.cut_rows) == (1024, 64, 1, 0)
    packed = spec_on(path, gpus=4, packing=True)
    assert (packed.seq_len, packed.global_batch) == (4096, 4)
    assert spec_on(write(path, [300, 10**6])).seq_len == spec.arch.context


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"workload": "generate"}, "dataset=.* means nothing to workload=generate"),
        ({"workload": "rlhf"}, "dataset=.* means nothing to workload=rlhf"),
        ({"engine": {"name": "megatron"}, "device": "cpu"}, "megatron does not implement dataset"),
        ({"engine": {"name": "command", "argv": ["a"], "runs_arch": True}}, "command does not implement dataset"),
        ({"images": 2}, "contradicts dataset"),
        ({"dataset": None, "packing": True}, "needs a dataset"),
        ({"dataset": None, "tokenizer": "a"}, "means nothing to a run with no dataset"),
    ],
)
def test_what_cannot_take_a_dataset_refuses_it(tmp_path, keys, told):
    with pytest.raises(BadInput, match=told):
        spec_on(**{"dataset": write(tmp_path / "a.csv", [5])} | keys)
