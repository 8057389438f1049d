import json
import re
import subprocess
import sys
from pathlib import Path

import plain
import pytest
import torch
from conftest import ROOT
from plain import QUESTIONS, prompt
from torch.nn.functional import cosine_similarity

from softcot_hf.cli import COMMANDS, find_command
from softcot_hf.cli.parser import Parser
from softcot_hf.evaluation.thoughts import inspect_thoughts


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(softcot, capsys, command):
    with pytest.raises(SystemExit) as stop:
        softcot(command, "--help")
    assert stop.value.code == 0 and "--config" in capsys.readouterr().out


def test_the_help_of_train_is_short_and_true_and_the_rest_is_under_help_all(softcot, capsys):
    def shown(flag):
        with pytest.raises(SystemExit):
            softcot("train", flag)
        return capsys.readouterr().out

    short, whole = shown("--help"), shown("--help-all")
    assert len(short.splitlines()) < 100 and "--adam-beta1" not in short and "--adam-beta1" in whole
    for default in (
        "Default: 5e-05; 0.0001 for coconut; 0.0003 for lora.",
        "Default: 4; 6 for coconut.",
        "Default: 0.25.",
    ):
        assert default in " ".join(short.split())


def test_every_released_flag_is_still_taken():
    for command, flags in json.loads((ROOT / "tests/released/flags.json").read_text()).items():
        find_command(command).add_arguments(parser := Parser())
        assert set(flags) <= {flag for action in parser.actions for flag in action.option_strings}


@pytest.mark.slow
@pytest.mark.parametrize("program", [["-m", "softcot_hf"], [Path(sys.executable).with_name("softcot")]])
def test_the_first_help_imports_no_subcommand(program):
    done = subprocess.run([sys.executable, "-X", "importtime", *program, "--help"], capture_output=True, text=True)
    assert "sweep" in done.stdout and "softcot_hf.cli" in done.stderr
    assert not re.search(r"softcot_hf\.(training|evaluation|experiments|serving)", done.stderr)


def test_ask_prints_the_plain_reply(softcot, model, saved):
    tokens = plain.greedy(model, prompt(model, QUESTIONS[0]), QUESTIONS[0], 8)
    printed = softcot("ask", saved, QUESTIONS[0], "--max-new-tokens", 8)
    assert printed.startswith(model.tokenizer.decode(tokens, skip_special_tokens=True).strip() + "\n[truncated")
    assert softcot("ask", saved, QUESTIONS[0], "--max-new-tokens=2", "--num-chains=3").count("--- Chain") == 3


def test_a_config_file_holds_any_argument_and_typed_flags_win(softcot, saved, tmp_path):
    config = tmp_path / "eval.yaml"
    config.write_text(f"model: {saved}\ndata: demo\nlimit: 9\nmax-new-tokens: 2\nseeds: [3, 4]\ndo_sample: true\n")
    printed = softcot("eval", "--config", config, "--limit=2", "--output-dir", tmp_path / "out")
    assert re.search(r"\n\ndemo: 2 test questions, sampled .* up to 2 new tokens, .*\sseeds\s+3\s+4\n", printed)


@pytest.mark.parametrize(
    ("in_file", "typed", "scorers"),
    [
        ("", "--scorer a", ["a"]),
        ("", "--scorer a --scorer=b", ["a", "b"]),
        ("scorer: a", "", ["a"]),
        ("scorer: [a, b]", "", ["a", "b"]),
        ("scorer: [a, b]", "--scorer c", ["c"]),
    ],
)
def test_each_scorer_has_a_flag_of_its_own_so_that_the_model_may_follow(tmp_path, in_file, typed, scorers):
    (config := tmp_path / "eval.yaml").write_text(f"data: demo\noutput_dir: out\n{in_file}")
    find_command("eval").add_arguments(parser := Parser())
    arguments = parser.parse_with_config([f"--config={config}", *typed.split(), "my-model"])
    assert (arguments.scorer, arguments.model) == (scorers, "my-model")


NESTED_ALIASES = "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9 if i else 'x'}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NESTED_ALIASES, "the limit is 1,000,000 characters"),
        (f"a: &a {'x' * 2000}\nseeds: [{'*a, ' * 600}]", "the limit is 1,000,000 characters"),
        ("#" * 1_000_001, "the limit is 1,000,000 characters"),
        ("seeds: &a [*a]", "the limit is 1,000,000 characters"),
        ("prompt_date: 2024-13-45", "cannot be read as YAML"),
        ("seeds: [1", "cannot be read as YAML"),
    ],
    ids=lambda value: value[:12],
)
def test_a_yaml_file_that_is_damaged_or_too_large_is_refused_by_name(refused, tmp_path, content, message):
    (path := tmp_path / "x.yaml").write_text(content)
    for command in (["eval", "--config"], ["sweep", "--output-dir=out"]):
        assert message in (said := refused(*command, path)) and "x.yaml" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data demo", "--backbone and --output-dir"),
        ("train --backbone {b} --assistant {b} --output-dir {t}/o --data {t}/no.csv", "There is no file"),
        ("train --backbone {b} --assistant {b} --output-dir {t}/o --data demo --num-thoughts 0", "num_thoughts"),
        ("train --backbone {t} --assistant {b} --output-dir {t}/o --data demo", "Could not load the backbone"),
        ("ask {t} Why?", "not a SoftCoT model"),
        ("ask {m} Why? --num-thoughts -1", "num_thoughts"),
        ("ask {m} " + "x" * 900, "tokens"),
        ("ask {m} Why? --config {t}/no.yaml", "no.yaml"),
        ("eval {m} --data demo --output-dir {t}/o --methods best", "Unknown method 'best'"),
        ("eval {m} --data demo --output-dir {t}/o --limit 0", "limit must be at least 1"),
        ("eval {m} --data aqua --data-dir {t} --output-dir {t}/o", "should be at"),
        ("inspect {m} Why? --top 1000000000", "the limit is 1,000"),
        ("inspect {m} Why? --data demo --limit -1", "limit must be at least 1"),
        ("eval --data demo --output-dir {t}/o", "Give a trained MODEL"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gives_one_line(refused, saved, tiny, tmp_path, arguments, message):
    assert message in refused(*(part.format(b=tiny("llama"), m=saved, t=tmp_path) for part in arguments.split()))


@torch.no_grad()
def test_inspect_gives_the_nearest_tokens_and_the_mean_cosine(softcot, model, saved):
    thoughts = torch.stack([plain.thoughts(model, question, 4) for question in QUESTIONS])
    table = model.backbone.get_input_embeddings().weight
    printed = softcot("inspect", saved, QUESTIONS[0])
    for n, found in enumerate(inspect_thoughts(model, QUESTIONS[0], QUESTIONS[1:], top=2)):
        nearest = cosine_similarity(thoughts[0, n][None], table).topk(2).indices
        pairs = [cosine_similarity(thoughts[i, n], thoughts[j, n], 0) for i in range(5) for j in range(i)]
        assert [token for token, _ in found.nearest] == [model.tokenizer.decode([i]) for i in nearest]
        assert found.cosine == pytest.approx(float(sum(pairs) / 10), abs=1e-5)
        assert repr(found.nearest[0][0]) in printed.splitlines()[n + 1]
