import json
import re
from pathlib import Path

from checkpoints import assert_holds, read_index

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "checkpoints.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def test_the_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python")), names)
    assert_holds("model.safetensors", {"h.0.qkv": names["weight"]})


def test_the_sample_index_is_part_of_the_fixture():
    index = read_index(ROOT / "tests" / "data" / "checkpoint-format-1")
    index |= {"files": index["files"][:1], "tensors": {"rows": index["tensors"]["rows"]}}
    assert json.loads(blocks("json")[0].replace(", ...", "")) == index
