import json

import pytest


@pytest.fixture
def explain(in_process, tmp_path):
    """Explains a file with this text. Gives explain.json with all that was printed as `text`, or the refusal."""

    def of(text, *overrides, name="job.sh"):
        (tmp_path / name).write_text(text)
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        code, printed = in_process("explain", name, f"out={out}", *overrides)
        assert code in (0, 2), printed
        return printed if code else json.loads((out / "explain.json").read_text()) | {"text": printed}

    return of
