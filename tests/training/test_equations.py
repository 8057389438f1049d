"""The equations recipe: the search, the fitted projector's start, and the whole command."""

import json
import random
import re
from fractions import Fraction
from itertools import cycle, islice

import plain
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel

from softcot_hf import (
    ProjectorTrainingArguments,
    SoftCoTForCausalLM,
    recipe_settings,
    tokenize_example,
    train_equations,
)
from softcot_hf.engine.solver import Solver
from softcot_hf.engine.voting import Chain, Solution
from softcot_hf.prompting.texts import TERSE_EXAMPLES
from softcot_hf.training.recipes.equation_search import find_equations
from softcot_hf.training.recipes.general_questions import QUESTIONS, general_examples

SUMS = {f"Ava has {a} cards and buys {b}. How many now?": (a, "+", b, a + b) for a in (13, 17, 19) for b in range(3, 8)}
SUMS |= {f"Ben loses {b} of {a} beads. How many stay?": (a, "-", b, a - b) for a in (23, 29, 31) for b in range(3, 8)}


@pytest.fixture
def sums(tmp_path):
    path = tmp_path / "sums.jsonl"
    rows = [{"question": question, "answer": own[-1]} for question, own in SUMS.items()]
    path.write_text("".join(json.dumps(row) + "\n" for row in [*rows, {"question": "How many legs?", "answer": 4}]))
    return path


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Kim had seven hundred twenty-five points and lost 1,200 less 0.", "475", "1200 - 725 = 475"),
        ("Each one of 4 discs costs the same, $4.80 in all.", "$1.20", "4.80 / 4 = 1.2"),
        ("On the 2nd day she ran twice as far as her 9 miles.", "18 miles", "2 * 9 = 18"),
        ("He saw 4 vans, and then one more.", "5", "4 + 1 = 5"),
        ("Of 47 guests 41 left, and 20 came.", "26", "47 - 41 = 6\n6 + 20 = 26"),
        ("She is 35, and has 12 cats and 3 dogs.", "15", "12 + 3 = 15"),
        ("A van seats 12. How many for 99 people?", "9", "99 / 12 = 8 remainder 3"),
        ("The greatest number of equal sets of 12 and 18?", "6", "GCD(12, 18) = 6"),
        ("How many more is 18 than 12?", "6", "18 - 12 = 6"),
        ("Buses leave every 4 and 6 minutes. When do both leave again?", "12", "LCM(4, 6) = 12"),
        ("How many legs have 3 cats?", "12", None),
        ("Add 2, 3, 5, 7 and 11.", "28", None),
        ("Share 2 among 3.", "2/3", None),
        ("Divide 8 by 0.", "0", None),
        ("Take 999999999999 times 999999999998 times 999999999997, over 0.000001.", "7", None),
    ],
)
def test_the_search_finds_what_the_question_means(question, answer, expected):
    assert find_equations(question, answer) == expected


def test_every_line_is_true_and_uses_only_the_questions_numbers():
    draw, found = random.Random(0), 0
    for _ in range(300):
        numbers, goal = [draw.randint(2, 12) for _ in range(draw.randint(3, 4))], draw.randint(1, 40)
        lines = find_equations(" and ".join(map(str, numbers)), str(goal))
        left = list(map(Fraction, numbers))
        for line in lines.split("\n") if lines else ():
            a, sign, b, result = re.fullmatch(r"(\S+) (\S) (\S+) = (\S+)", line).groups()
            a, b, result = map(Fraction, (a, b, result))
            assert {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[sign] == result
            left.remove(a)
            left.remove(b)
            left.append(result)
        found += bool(lines)
        assert not lines or left[-1] == goal
    assert found > 100


@pytest.mark.parametrize(
    ("method", "backbone", "assistant"),
    [("softcot", "llama", "qwen2"), ("softcot", "qwen2", "llama"), ("prompt-tuning", "llama", "qwen2")],
)
def test_the_thoughts_start_as_the_regression_on_each_rows_operations_unless_the_assistant_is_smaller(
    tiny, sums, tmp_path, method, backbone, assistant
):
    settings = recipe_settings("equations", method)
    model = SoftCoTForCausalLM.from_models(tiny(backbone), tiny(assistant), method=method, **settings)
    args = ProjectorTrainingArguments(str(tmp_path / "out"), max_steps=1, learning_rate=0)
    with pytest.warns(UserWarning, match="Only 30 of 31 questions had equations"):
        run = train_equations(model, sums, args, validation_rows=0, max_new_tokens=4)
    tokenizer = model.tokenizer
    assert len(run.train_dataset) == 32 and run.train_dataset[:30] == [
        tokenize_example(tokenizer, question, str(own[-1]), "{} {} {} = {}".format(*own))
        for question, own in SUMS.items()
    ]

    def word(text):
        return next(i for i in tokenizer.encode(f" {text}", add_special_tokens=False) if tokenizer.decode(i).strip())

    names = [{"+": "add", "-": "subtract"}[own[1]] for own in SUMS.values()]
    ids = torch.tensor([[word("only")] * 2 + [word(name)] * 2 for name in names])
    ids = torch.cat([ids, torch.tensor([[word("several")] * 2 + [word("steps")] * 2])])
    embed, questions = model.backbone.get_input_embeddings(), [*SUMS, "How many legs?", *QUESTIONS[:2]]
    pause = embed(torch.tensor(tokenizer.encode(" ...", add_special_tokens=False))).mean(0)
    targets = torch.cat([embed(ids), pause.expand(2, 4, -1)]).double()
    expected = targets.mean(0).expand_as(targets)
    if (method, assistant) == ("softcot", "qwen2"):
        assert model.assistant.num_parameters() > model.backbone.num_parameters()
        states = torch.stack([plain.states(model, question, 4) for question in questions]).double()
        variance = states.var(0, correction=0)
        x = ((states - states.mean(0)) / ((variance + variance.mean(1, keepdim=True)) / 2).sqrt()).flatten(0, 1)
        hat = x @ x.T @ torch.linalg.inv(x @ x.T + 0.3 * 132 * torch.eye(132))  # the dual form
        expected = expected + (hat @ (targets - expected).flatten(0, 1)).view_as(targets)
        assert (expected - targets).norm() < 0.8 * (targets.mean(0) - targets).norm()
    assert_close(plain.thoughts_for(model, questions, 4).double(), expected, atol=1e-4, rtol=1e-3)
    if method == "softcot":
        six = plain.thoughts_for(model, list(SUMS)[:1], 6)
        assert six.shape[1] == 6 and torch.allclose(six[:, :4], expected[:1].float(), atol=1e-4)


ROOMY = {"max_position_embeddings": 1024}  # for the terse examples
THREE_STEPS = "Of 50 eggs 7 crack, 11 are sold and 13 are eaten. How many stay?"
CHANCE = "Take 20, 31, 43 and 59."
WRITTEN = {
    "How many legs?": [
        "The answer is 4.",
        "Two pairs of two: 2 * 2 = 4\nThe answer is 4.",
        "2 * 2 = 4\nThe answer is 4.",
        "5\nThe answer is 5.",
    ],
    THREE_STEPS: ["Gone: 7 + 11 + 13 = 31\nLeft: 50 - 31 = 19\nThe answer is 19."],
    CHANCE: ["20 + 31 = 51\nThe answer is 51."],
}


@pytest.fixture
def scripted(sums, monkeypatch):
    """Adds rows of three steps. After the terse examples, the backbone writes `WRITTEN`. Gives what it was asked."""
    more = [{"question": THREE_STEPS, "answer": 19}, {"question": CHANCE, "answer": 153}]
    sums.write_text(sums.read_text() + "".join(json.dumps(row) + "\n" for row in more))
    asked, write = [], Solver.run

    def stand_in(solver, jobs, scorers):
        for index, solution in write(solver, jobs, scorers):
            prompt = solver.model.tokenizer.decode(jobs[index].ids)
            if all(question in prompt and steps in prompt for question, steps, _ in TERSE_EXAMPLES):
                asked.append(next(question for question in WRITTEN if question in prompt))
                texts = islice(cycle(WRITTEN[asked[-1]]), len(solution.chains))
                solution = Solution(None, [Chain(text, list(text), None, False) for text in texts])
            yield index, solution

    monkeypatch.setattr(Solver, "run", stand_in)
    return asked


def test_harder_rows_teach_the_backbones_shortest_right_chain_that_shows_its_working(tiny, sums, tmp_path, scripted):
    def train(name, method, **options):
        model = SoftCoTForCausalLM.from_models(tiny("llama", **ROOMY), tiny("qwen2"), method=method)
        args = ProjectorTrainingArguments(str(tmp_path / name), max_steps=1)
        options |= {"validation_rows": 0, "general_share": 0, "max_new_tokens": 2, "samples_dir": tmp_path / "shared"}
        taught = [own["labels"] for own in train_equations(model, sums, args, **options).train_dataset[30:]]
        replies = [model.tokenizer.decode([i for i in labels if i >= 0], True).strip() for labels in taught]
        return replies, model.config.training.get("own_chain_rows")

    found = [
        f"{find_equations(q, answer)}\nThe answer is {answer}." for q, answer in [(THREE_STEPS, "19"), (CHANCE, "153")]
    ]
    assert train("none", "softcot", own_chains=0) == (found, None) and not scripted
    expected = [WRITTEN[THREE_STEPS][0], found[1], "2 * 2 = 4\nThe answer is 4."]
    assert train("one", "softcot") == train("two", "prompt-tuning") == (expected, 2)
    assert sorted(scripted) == sorted(WRITTEN)  # once, for both runs
    with pytest.raises(ValueError, match="own_chains must be at least 0"):
        train("three", "softcot", own_chains=-1)


@pytest.mark.parametrize(("solved", "taught"), [(4, (31, 6)), (5, (0, 8))])
def test_a_backbone_that_solves_half_of_the_harder_rows_learns_only_its_own_chains(
    tiny, sums, tmp_path, scripted, monkeypatch, solved, taught
):
    harder = [f"How many sides has the shape {letter}?" for letter in "abcdefghijk"]
    sums.write_text(sums.read_text() + "".join(json.dumps({"question": q, "answer": 6}) + "\n" for q in harder))
    for number, question in enumerate([*harder, *SUMS]):
        right = number < solved or number == len(harder)
        answer = (SUMS[question][-1] if question in SUMS else 6) if right else 0
        monkeypatch.setitem(WRITTEN, question, [f"Count: {answer}\nThe answer is {answer}."])
    model = SoftCoTForCausalLM.from_models(tiny("llama", **ROOMY), method="prompt-tuning")
    args = ProjectorTrainingArguments(str(tmp_path / "out"), max_steps=1)
    run = train_equations(model, sums, args, validation_rows=0, general_share=0, max_new_tokens=2)
    replies = [model.tokenizer.decode([i for i in own["labels"] if i >= 0], True) for own in run.train_dataset]
    own = sum(reply.strip() in [text for texts in WRITTEN.values() for text in texts] for reply in replies)
    assert (len(replies) - own, own) == taught
    assert (model.config.training["equation_rows"], model.config.training["own_chain_rows"]) == taught


def test_a_run_that_began_with_equations_alone_goes_on_so(softcot, tiny, sums, tmp_path, kill_after, scripted):
    command = ["train", "--backbone", tiny("llama", **ROOMY), "--assistant", tiny("qwen2"), "--data", sums]
    command += ["--recipe=equations", "--max-steps=4", "--save-steps=2", "--max-new-tokens=2", "--validation-rows=0"]
    command += ["--output-dir"]
    softcot(*command, tmp_path / "one", "--own-chains=0")
    kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*command, tmp_path / "two", "--own-chains=0")
    stored = json.loads((path := tmp_path / "two/training_run.json").read_text())
    del stored["settings"]["own_chains"]
    stored["settings"] |= stored.pop("length")
    path.write_text(json.dumps(stored))
    softcot(*command, tmp_path / "two")
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert not scripted and all(torch.equal(one[name], two[name]) for name in one)


def test_general_questions_teach_the_bare_backbones_own_opening_and_not_to_stop_there(model):
    examples = general_examples(model, len(QUESTIONS) + 1)
    assert len(examples) == len(QUESTIONS) + 1 and examples[-1] == examples[0]
    tokenizer, cut = model.tokenizer, 0
    for question, example in zip(QUESTIONS[:4], examples, strict=False):
        bare = torch.tensor([plain.prompt(model, question, num_thoughts=0)])
        written = model.backbone.generate(bare, max_new_tokens=32, do_sample=False)[0, bare.shape[1] :].tolist()
        prompt, ended = plain.prompt(model, question), len(written) < 32
        assert example["input_ids"][: len(prompt)] == prompt and example["labels"].count(-100) == len(prompt)
        taught = example["labels"][len(prompt) :]
        assert (taught[-1] in tokenizer.all_special_ids) == ended
        assert tokenizer.decode(taught, True).strip() == tokenizer.decode(written, True).strip()
        cut += not ended
    assert cut


def test_the_recipe_sets_up_the_model_and_a_killed_run_ends_alike(softcot, tiny, sums, tmp_path, kill_after):
    command = ["train", "--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--data", sums, "--max-steps=4"]
    command += ["--recipe=equations", "--save-steps=2", "--max-new-tokens=4", "--output-dir"]
    assert re.search(
        r"by equations, drawing on 28 rows.\n2[78] of them had equations", softcot(*command, tmp_path / "one")
    )
    model = AutoModel.from_pretrained(tmp_path / "one")
    assert (model.config.projector_init, model.config.thought_position) == ("fitted", "reply")
    ids = plain.prompt(model, plain.QUESTIONS[0])
    assert ids[-4:] == [model.slot_id] * 4
    (solution,) = model.solve(plain.QUESTIONS[:1], max_new_tokens=5)
    assert solution.chains[0].token_ids == plain.greedy(model, ids, plain.QUESTIONS[0], 5)

    kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*command, tmp_path / "two")
    softcot(*command, tmp_path / "two")
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert all(torch.equal(one[name], two[name]) for name in one)


def test_a_run_goes_on_in_another_dtype_with_its_best_weights(softcot, guess_command, tmp_path, kill_after):
    out = tmp_path / "out"
    command = [*guess_command, out, "--max-steps=4", "--eval-steps=2", "--save-steps=1"]
    kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*command, "--dtype=bfloat16")
    (best,) = out.glob("_validation/best-0.safetensors")
    for _ in ("resumed", "already finished"):
        assert "Trained for 4 steps" in softcot(*command, "--dtype=float32")
    assert list(out.glob("_validation/best-0.safetensors")) == [best]
    history = json.loads((out / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "held_out_accuracy" in entry] == [0, 2, 4]


def test_a_trained_model_is_not_started_again(tiny, sums, tmp_path):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"), **recipe_settings("equations"))
    train_equations(model, sums, ProjectorTrainingArguments(str(tmp_path / "one"), max_steps=2), validation_rows=0)
    before = model.projector.bias.clone()
    args = ProjectorTrainingArguments(str(tmp_path / "two"), max_steps=1, learning_rate=0)
    run = train_equations(model, sums, args, validation_rows=0, general_share=0)
    assert torch.equal(model.projector.bias, before) and len(run.train_dataset) == 30


def test_typed_flags_win_and_rows_with_no_equations_are_refused(softcot, refused, tiny, sums, tmp_path):
    command = ["train", "--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--data", sums, "--max-steps=1"]
    softcot(
        *command,
        "--recipe=equations",
        "--thought-position=question",
        "--eval-strategy=no",
        "--output-dir",
        tmp_path / "one",
    )
    config = json.loads((tmp_path / "one/config.json").read_text())
    assert (config["thought_position"], config["placeholder"]) == ("question", "The answer is ")
    sums.write_text(json.dumps({"question": "Is 3 more than 2?", "answer": "yes"}))
    assert "0 of 1 questions had equations" in refused(*command, "--recipe=equations", "--output-dir", tmp_path / "two")
