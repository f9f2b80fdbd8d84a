"""The code in the README and in docs/ runs, and their links lead somewhere."""

import re
import sys

import pytest
from hydra import compose, initialize_config_dir
from support.helpers import ROOT, Net, skip_on_old_python

import accessmix as am

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    skip_on_old_python("add_aux_losses(" in "".join(blocks(page, "python")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), "utf-8")
    exec(compile(script.read_text("utf-8"), script, "exec"), {"__name__": "page"})


def test_yaml_blocks_declare_their_terms(tmp_path):
    """The pages of recipes have tests of their own."""
    found = []
    for index, block in enumerate(blocks(ROOT / "docs/reference/hydra.md", "yaml")):
        (tmp_path / f"block{index}.yaml").write_text(block)
        with initialize_config_dir(str(tmp_path), version_base="1.3"):
            cfg = compose(f"block{index}")
        am.configure(cfg.get("access"))
        found.append(
            [name for name, _ in am.WithAuxLosses(Net(), cfg.aux_loss).terms.named_children()]
        )
    assert found == [["load_balance", "router_z"], ["early", "late"], ["deep"]]


def anchors(page):
    """GitHub drops a heading's punctuation, and puts a hyphen for each space."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            assert anchor in anchors(linked)
