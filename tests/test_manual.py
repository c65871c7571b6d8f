"""The manual's Python examples run, a page's in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8")) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_a_pages_examples_run(page):
    names = {}
    for block in EXAMPLES[page]:
        exec(block if torch.cuda.is_available() else block.replace('"cuda"', '"cpu"'), names)
    assert "hm" in names or "gaussians" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_recipe_slices_the_logits_to_shift_them(page):
    """Autograd copies a slice's gradient into a new array of the logits' size. Padding the labels with -100 is free."""
    assert not re.findall(r"hm\.(?:cross_entropy|log_prob)\w*\(\w+\[[^]]*:-1.*", page.read_text(encoding="utf-8"))
