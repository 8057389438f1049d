"""The README's Python runs, and the links between the pages lead somewhere."""

import re

import pytest
from checkpoints.test_hub import hub  # noqa: F401 (a fixture)
from conftest import ROOT
from markdown_it import MarkdownIt
from safetensors.torch import load

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TINY_MODELS = {"HuggingFaceTB/SmolLM2-360M-Instruct": "maker/big", "HuggingFaceTB/SmolLM2-135M-Instruct": "maker/small"}


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to a page's headings. It numbers those that recur."""
    tokens = parse(page)
    headings = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{before}" if (before := names[:i].count(name)) else name for i, name in enumerate(names)}


def broken_links(page):
    inline = [child for token in parse(page) for child in token.children or ()]
    links = [link for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]
    broken = []
    for link in links:
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found_and_a_comment_in_code_is_no_heading(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `name`, twice\n\n# A `name`, twice\n\n```bash\n# comment\n```\n\n"
        "[a](#a-name-twice) [b](page.md#a-name-twice-1) [c](https://example.org) [d](#comment) ![e](gone.png)\n\n"
        "| Column |\n|---|\n| [f](gone.md) |\n"
    )
    assert broken_links(page) == ["#comment", "gone.png", "gone.md"]


@pytest.mark.slow
def test_the_readmes_python_trains_pushes_loads_and_generates(hub, python):  # noqa: F811
    script = "\n".join(token.content for token in parse(ROOT / "README.md") if token.info == "python")
    for name, tiny_name in TINY_MODELS.items():
        assert name in script
        script = script.replace(name, tiny_name)

    # `solve` decodes by another path than `generate`, and must give the reply that the README prints.
    reply = "model.solve([chat], max_new_tokens=64)[0].chains[0].text"
    printed = python("-c", f"{script}\nprint('SOLVED', {reply})", **hub.environment("author"))

    by_readme, _, by_solve = printed.rpartition("SOLVED ")
    assert by_solve.strip() and by_readme.strip().endswith(by_solve.strip())
    # A scaled projector's weight starts at zero, so this one has been trained.
    assert load(hub.files("user/my-projector")["model.safetensors"])["projector.weight"].any()
