"""The layers, the extension points, the API reference and the released names."""

import ast
import inspect
import json
import re
import runpy
import shutil
from functools import partial
from graphlib import TopologicalSorter
from operator import attrgetter

import pytest
from conftest import ROOT

import softcot_hf
from softcot_hf.methods import METHODS

PACKAGE = ROOT / "softcot_hf"
# From the top. A package imports only from the rows below its own.
LAYERS = [
    ["cli"],
    ["experiments", "serving"],
    ["training", "conversion"],
    ["evaluation"],
    ["modeling_softcot"],
    ["checkpoints"],
    ["methods"],
    ["engine", "data"],
    ["prompting", "scoring"],
    ["configuration_softcot", "upstream", "utils"],
]
REGISTRIES = ["methods/__init__.py", "training/recipes/__init__.py", "scoring/__init__.py"]
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}


def imports(name):
    """The package's modules that a module imports anywhere, even for types alone or inside a function."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("softcot_hf") for alias in node.names), "Use a relative import."
        elif isinstance(node, ast.ImportFrom) and not node.level:
            assert not node.module.startswith("softcot_hf"), "Use a relative import."
        elif isinstance(node, ast.ImportFrom):
            base = [*name.split(".")[: -node.level], *filter(None, [node.module])]
            for alias in node.names:
                choices = (
                    ".".join([*path, *end]) for path in ([*base, alias.name], base) for end in ([], ["__init__"])
                )
                yield next(choice for choice in choices if choice in FILES)


def test_imports_point_down_and_form_no_circle():
    row = {"__init__": -1, "__main__": -1} | {name: number for number, names in enumerate(LAYERS) for name in names}
    graph = {name: set(imports(name)) for name in FILES}
    assert sum(map(len, graph.values())) > 200 and row.keys() == {name.partition(".")[0] for name in FILES}
    for name, imported in graph.items():
        own = name.partition(".")[0]
        others = {other.partition(".")[0] for other in imported} - {own}
        assert not [other for other in others if row[other] <= row[own]], name
    assert list(TopologicalSorter(graph).static_order())


def test_only_the_list_of_methods_and_the_migrations_import_the_probes():
    users = {name for name in FILES if any(other.startswith("methods.probes.") for other in imports(name))}
    outside = {name for name in users if not name.startswith("methods.probes.")}
    assert outside == {"__init__", "methods.__init__", "checkpoints.migrations"}


def test_the_tests_mirror_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").glob("*/**/test_*.py")}
    assert folders and all((PACKAGE / folder).is_dir() or str(folder) == "modeling" for folder in folders)


def test_no_file_name_recurs():
    names = [path.name for path in FILES.values() if path.name != "__init__.py"]
    assert len(names) == len(set(names)), {name for name in names if names.count(name) > 1}


def test_no_method_extends_another_and_no_shared_code_tests_a_methods_name():
    assert not [(a, b) for a in METHODS.values() for b in METHODS.values() if a is not b and issubclass(a, b)]
    for name, path in FILES.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare):
                constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert name == "checkpoints.migrations" or not constants & set(METHODS), name


def test_the_api_reference_is_current_and_names_every_argument():
    writer = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "Run python docs/write_api.py"
    for name, thing in writer["public_objects"]().items():
        assert f"# `{name}`" in writer["PAGE"].read_text()
        if not isinstance(thing, partial):
            documented = set(re.findall(r"^\s+\*{0,2}(\w+): ", thing.__doc__, re.MULTILINE))
            assert {parameter.name for parameter in writer["parameters"](thing) or ()} <= documented, name


def test_released_names_import_and_take_their_released_arguments():
    for name, arguments in json.loads((ROOT / "tests/released/names.json").read_text()).items():
        if arguments:
            inspect.signature(attrgetter(name)(softcot_hf)).bind_partial(**dict.fromkeys(arguments))
        assert attrgetter(name)(softcot_hf)
    for name in ("LoRA", "PromptTuning", "Coconut"):
        assert issubclass(getattr(softcot_hf, f"{name}ForCausalLM"), softcot_hf.SoftCoTForCausalLM)


@pytest.mark.slow
def test_a_new_method_recipe_and_kind_are_one_class_and_one_entry_each(python, tiny, tmp_path):
    """The files are the examples in the docs."""
    shutil.copytree(PACKAGE, tmp_path / "softcot_hf")
    blocks = re.findall(
        r"```python\n# (softcot_hf/\S+)\n(.*?)```", (ROOT / "docs/development.md").read_text(), re.DOTALL
    )
    for (path, source), registry in zip(blocks, REGISTRIES, strict=True):
        (tmp_path / path).write_text(source)
        own, name = re.search(r'class (\w+).*?name = "(.*?)"', source, re.DOTALL).groups()
        start = f"from {path.removesuffix('.py').replace('/', '.')} import {own}\n\\g<0>{name!r}: {own},"
        file = tmp_path / "softcot_hf" / registry
        file.write_text(re.sub(r"^[A-Z]+: dict\[str, type\[\w+\]\] = \{", start, file.read_text(), flags=re.MULTILINE))
    rows = [{"question": f"When does train {i} leave?", "answer": f"{i}:30"} for i in range(1, 13)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    script = f"""
from softcot_hf.cli import main
main("train --backbone {tiny("llama")} --method one-vector --start-scale 2 --recipe shortest-half --data rows.json "
     "--max-steps 1 --max-new-tokens 2 --output-dir model".split())
main("eval model --data rows.json --limit 2 --max-new-tokens 2 --output-dir results".split())
"""
    printed = python("-c", script)
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert (config["method"], config["start_scale"], config["kind"]) == ("one-vector", 2, "time")
    assert "by shortest-half" in printed and "cannot tell one-vector from zero-shot" in printed
