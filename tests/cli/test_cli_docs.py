"""The manual's transcripts and pictures are what the command prints today."""

import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PICTURES = {
    "layout-even.svg": "show x=2,y=4:[x,y] --shape 1024,768",
    "layout-uneven.svg": "show x=2,y=3:[x,y] --shape 5,10",
    "layout-fused.svg": "show tp=2:[_,tp(segments=4096+1024+1024)] --shape 4096,6144",
    "plan.svg": "plan fsdp=8:[fsdp,_] dp=2,tp=4:[_,tp] --shape 4096,4096 --dtype bf16 --hosts 2",
}


@pytest.mark.parametrize("name", PICTURES)
def test_picture(cli, name):
    """To redraw one, run its command with `--svg docs/images/NAME`."""
    drawn = cli.out(*PICTURES[name].split(), "--svg", "-")
    assert (DOCS / "images" / name).read_text(encoding="utf-8") == drawn


def test_transcripts(cli):
    page = (DOCS / "cli.md").read_text(encoding="utf-8")
    pattern = r"^\$ shardmesh ((?:show|check|convert|plan) .*)\n((?:(?![$`]).*\n)*)"
    transcripts = re.findall(pattern, page, re.MULTILINE)
    assert len(transcripts) >= 5
    for command, shown in transcripts:
        assert "".join(cli.run(*shlex.split(command))[1:]) == shown
