import re
import runpy
from contextlib import ExitStack
from unittest import mock

import pytest
from harness import DEVICE, ROOT, needs_dot

from tfuse.frontend.ops.lowering import LOWERINGS
from tfuse.graph.pointwise import OPS
from tfuse.sched.monoids import MONOIDS

MANUAL = "api", "scheduling", "products", "memory", "torch-compile", "ops", "limits", "extending"
PAGES = ["README.md", pytest.param("docs/getting-started.md", marks=needs_dot), *(f"docs/{name}.md" for name in MANUAL)]


@pytest.mark.filterwarnings("error:.*recipe")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        for table in (LOWERINGS, OPS, MONOIDS):
            stack.enter_context(mock.patch.dict(table))
        exec(compile("\n".join(blocks), page, "exec"), {})


@pytest.mark.skipif(DEVICE == "cuda", reason="the page shows the plan for meta tensors where there is no GPU")
def test_the_architecture_shows_what_the_compiler_makes():
    page = (ROOT / "docs/architecture.md").read_text()
    for level, text in runpy.run_path(str(ROOT / "examples/levels.py"))["levels"]().items():
        assert f"\n{text}\n```" in page.partition(f"**{level}.**")[2]


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_the_picture_shows_the_figures_of_the_page():
    drawn = runpy.run_path(str(ROOT / "docs/images/speed.py"))["picture"]()
    assert drawn == (ROOT / "docs/images/speed.svg").read_text(), "run docs/images/speed.py"
