"""The README's Python and the tutorial's commands run, and the links between the pages lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from checkpoints.test_hub import hub  # noqa: F401 (a fixture)
from conftest import ROOT
from hub import commit
from markdown_it import MarkdownIt
from safetensors.torch import load
from transformers import AutoConfig, AutoModelForCausalLM

from softcot_hf.data.wages import POLICY

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TINY_MODELS = {"ibm-granite/granite-4.0-350m": "maker/big"}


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
def test_the_readmes_python_trains_pushes_loads_and_generates(hub, python, tiny):  # noqa: F811
    roomy = Path(tiny("llama", max_position_embeddings=1024))  # for the worked example
    commit(hub.repos, "maker/big", {path.name: path.read_bytes() for path in roomy.iterdir()})
    script = "\n".join(token.content for token in parse(ROOT / "README.md") if token.info == "python")
    for name, tiny_name in TINY_MODELS.items():
        assert name in script
        script = script.replace(name, tiny_name)

    # `solve` decodes by another path than `generate`, and must give the reply that the README prints.
    reply = "model.solve([chat], max_new_tokens=128)[0].chains[0].text"
    printed = python("-c", f"{script}\nprint('SOLVED', {reply})", **hub.environment("author"))

    by_readme, _, by_solve = printed.rpartition("SOLVED ")
    assert by_solve.strip() and by_readme.strip().endswith(by_solve.strip())
    # A frame's offsets start at zero, so this one has been trained.
    assert load(hub.files("user/my-projector")["model.safetensors"])["frame.weight"].any() and hub.private


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="It trains in int8, which is for x86.")
def test_the_tutorial_goes_from_a_file_to_a_model_that_its_last_commands_run(softcot, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = parse(ROOT / "docs/tutorial.md")
    exec("\n".join(block.content for block in blocks if block.info == "python"), {})
    lines = [line for block in blocks if block.info == "bash" for line in block.content.splitlines()]
    # A random model learns nothing, so these flags keep it and its example all the same, and make the commands short.
    short = {
        "train": "--keep-worse --num-examples=1 --max-steps=2 --max-new-tokens=4 --validation-rows=4 --max-rows=12",
        "eval": "--max-new-tokens=4 --limit=4",
        "ask": "--max-new-tokens=4",
        "export": "",
    }
    backbone, printed = tiny("llama", max_position_embeddings=4096), {}
    for line in (line for line in lines if line.startswith("softcot ")):
        _, name, *flags = shlex.split(line.replace("ibm-granite/granite-4.0-350m", str(backbone)))
        printed[name] = softcot(name, *flags, *short[name].split())

    assert list(printed) == list(short)
    for name in ("train", "eval"):
        assert all(method in printed[name] for method in ("zero-shot", "few-shot", "untuned", "prompt-tuning"))
    deploying = [line for line in lines if not line.startswith("softcot ")]
    assert deploying and set(deploying) <= set(map(str.strip, printed["export"].splitlines()))
    assert AutoConfig.from_pretrained("my-projector").system_prompt == POLICY
    assert type(AutoModelForCausalLM.from_pretrained("my-model")).__name__ == "LlamaForCausalLM"
