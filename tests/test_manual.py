"""The manual's Python snippets and links. Pages that need more have tests by their module."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def snippets(page):
    found = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/concepts.md",
        "docs/creation.md",
        "docs/models.md",
        "docs/porting-tensorflow.md",
        "docs/python.md",
        "docs/sparse.md",
        "docs/text-forms.md",
    ],
)
def test_the_snippets_run(page):
    exec("\n".join(snippets(page)), {})


def distributed_page():
    names = {}
    exec("\n".join(snippets("docs/distributed.md")), names)
    return names["columns"].shape


def test_the_distributed_snippets_run_on_four_ranks():
    assert run_ranks(distributed_page, 4) == [[8, 4]] * 4


def pytorch_snippet():
    names = {}
    exec(snippets("docs/frameworks.md")[0], names)
    return names["y"].to_local().numel()


def test_the_pytorch_snippet_runs():
    assert run_ranks(pytorch_snippet, 4, launcher="torchrun") == [0, 0, 30, 30]


def test_the_jax_snippet_runs():
    pytest.importorskip("jax")
    subprocess.run([sys.executable, "-c", snippets("docs/frameworks.md")[1]], check=True)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
