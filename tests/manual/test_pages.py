"""That the manual is whole: its links lead somewhere, and it leaves nothing out."""

import collections
import re

import pytest
from manual import ROOT, read

from shardmesh import dtensor, dtensor_device

PAGES = sorted(str(p.relative_to(ROOT)) for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", read(page), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((docs/[\w-]+\.md)", read("README.md")))
    assert listed == {page for page in PAGES if page.startswith("docs/")}


def test_every_snippet_is_one_that_these_tests_run():
    """A new kind of snippet on a page needs a test beside this one, and then its entry here."""
    tested = {
        "python": "README checkpoints concepts creation distributed faults frameworks "
        "kernel-packages kernels links models porting-tensorflow python quantized recipes sparse "
        "text-forms training-state tutorial views weight-sync",
        "cpp": "cpp notations",
        "cmake": "cpp",
        "cuda": "kernel-packages",
        "json": "checkpoints kernel-packages notations",
        "console": "cli",
    }
    found = collections.defaultdict(set)
    for page in PAGES:
        for language in set(re.findall(r"^```(\w+)", read(page), re.MULTILINE)) - {"sh", "text"}:
            found[language].add((ROOT / page).stem)
    assert found == {language: set(pages.split()) for language, pages in tested.items()}


def test_the_porting_page_has_every_name():
    words = set(re.findall(r"\w+", read("docs/porting-tensorflow.md")))
    assert {*dtensor.__all__, *dtensor_device.__all__} <= words


def test_the_limits_page_has_every_limit():
    constants = re.findall(r"constexpr \S+ (k\w+)", read("core/limits.h"))
    assert set(constants) == set(re.findall(r"`(k[A-Z]\w+)`", read("docs/limits.md")))
