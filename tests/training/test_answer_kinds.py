"""Labels, JSON, completions and the user's own scorer, through training and evaluation."""

import json

import plain
import pytest
from datasets import Dataset
from plain import chat
from transformers import AutoModel

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, evaluate_model, train_gold, train_projector
from softcot_hf.engine import Engine
from softcot_hf.evaluation.results import ResultFolder

LABELS = ["card_lost", "card_lost_abroad", "refund"]
TICKETS = [{"text": f"Private ticket {i}.", "category": LABELS[i % 3]} for i in range(30)]


def args(folder, **settings):
    return ProjectorTrainingArguments(str(folder), **{"max_steps": 1, "disable_tqdm": True} | settings)


def replies(trainer):
    decode = trainer.model.tokenizer.decode
    return [decode([i for i in example["labels"][:-1] if i != -100]) for example in trainer.train_dataset]


@pytest.fixture
def asked(monkeypatch):
    """The requests that reach any engine."""
    seen, decode = [], Engine.decode
    monkeypatch.setattr(Engine, "decode", lambda self, requests: seen.extend(requests) or decode(self, requests))
    return seen


@pytest.fixture(scope="module")
def router(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    trainer = train_projector(pair(), Dataset.from_list(TICKETS), args(folder), max_new_tokens=2)
    assert set(replies(trainer)) == set(LABELS)
    return folder


def test_labels_are_learned_from_the_answers_and_stored_and_the_card_shows_no_row(router):
    config, card = AutoModel.from_pretrained(router).config, (router / "README.md").read_text()
    assert (config.kind, config.labels, config.training["recipe"]) == ("label", LABELS, "gold")
    assert "YOUR TEXT TO LABEL" in card and "jars" not in card and "Private" not in card


def test_baselines_are_told_the_labels_and_every_method_can_be_held_to_them(router, asked, tmp_path):
    model, few = (
        AutoModel.from_pretrained(router),
        [{"text": "New.", "category": "Refund"}, {"text": "Other.", "category": "card lost"}],
    )
    options = {"train_data": TICKETS, "num_examples": 1, "hint_tokens": 1, "max_new_tokens": 30}
    summary = evaluate_model(model, few, tmp_path, methods=plain.SOFTCOT_EVALUATES, constrain_labels=True, **options)
    assert summary["settings"]["labels"] == LABELS and "macro_f1" in summary["methods"]["softcot"]
    for sample in ResultFolder(tmp_path).samples():
        assert sample["kind"] == "label" and sample["chains"][0]["text"] in LABELS
        assert sample["correct"] == (sample["answer"] == sample["gold"].lower().replace(" ", "_"))
    told = [
        all(label in model.tokenizer.decode(request.ids) for label in LABELS) for request in asked if request.constraint
    ]
    assert told == [True] * 8 + [False] * 6
    assert model.solve(["New."], constrain_labels=True, num_chains=3, seed=0)[0].answer in LABELS
    assert model.solve(["New."], max_new_tokens=3)[0].answer is None


@pytest.mark.parametrize(("method", "told"), [("zero-shot", True), ("softcot", False)])
def test_the_first_row_is_shown_with_the_labels_if_it_is_asked_with_them(router, capsys, tmp_path, method, told):
    rows = [{"text": "New.", "category": "refund"}]
    evaluate_model(AutoModel.from_pretrained(router), rows, tmp_path, methods=[method], max_new_tokens=1)
    assert (", ".join(LABELS) in capsys.readouterr().err) is told


def test_holding_to_labels_needs_labels(model):
    with pytest.raises(ValueError, match="needs answers of the kind label"):
        model.solve(["Why?"], constrain_labels=True)


@pytest.mark.parametrize(
    ("row", "kind", "reply"),
    [
        (lambda i: {"question": f"Q{i}", "answer": {"n": i, "tags": ["a"]}}, "json", lambda i: {"n": i, "tags": ["a"]}),
        (lambda i: {"prompt": f"Q{i}", "completion": f"SELECT {i}\nFROM t;"}, "text", lambda i: f"SELECT {i}\nFROM t;"),
    ],
    ids=["json", "completion"],
)
def test_json_and_completions_are_learned_verbatim(model, tmp_path, row, kind, reply):
    trainer = train_projector(model, [row(i) for i in range(8)], args(tmp_path))
    found = [json.loads(text) if kind == "json" else text for text in replies(trainer)]
    assert model.config.kind == kind and found == [reply(i) for i in range(8)]


def test_a_chat_file_trains_and_is_tested_with_its_earlier_turns(softcot, train, capsys, asked, tmp_path):
    def turns(i):
        return [
            {"role": "system", "content": "Be kind."},
            *chat(f"I have box {i}."),
            {"role": "assistant", "content": "Shall I open it?"},
            *chat("Yes please."),
        ]

    chats = [{"messages": [*turns(i), {"role": "assistant", "content": f"Box {i} is open."}]} for i in range(12)]
    for name, part in (("train", chats[:8]), ("validation", chats[7:10]), ("test", chats[10:])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    flags = ["--data", tmp_path / "train.jsonl", "--validation-data", tmp_path / "validation.jsonl", "--max-steps=1"]
    assert "On 3 held-out questions" in softcot(*train, *flags, "--output-dir", tmp_path / "m")
    model = AutoModel.from_pretrained(tmp_path / "m")
    assert model.config.training["rows"] == 7
    asked.clear()
    summary = evaluate_model(model, tmp_path / "test.jsonl", tmp_path / "r", methods=["softcot"], max_new_tokens=1)
    expected = [
        model.tokenizer.apply_chat_template(turns(i), add_generation_prompt=True, return_dict=False) for i in (10, 11)
    ]
    assert [request.ids for request in asked] == expected and summary["about"]["leaked"] == 0
    shown = capsys.readouterr().err
    assert "The first row, as the backbone reads it" in shown and "I have box 10." in shown and "[thought]" * 4 in shown


def share_of(completions, letter, **_):
    return [text.count(wanted) / max(len(text), 1) for text, wanted in zip(completions, letter, strict=True)]


ANSWERLESS = [{"question": f"Say something about box {i}.", "letter": "ea"[i % 2]} for i in range(12)]


def test_a_users_scorer_gets_the_columns_and_gives_fractions(model, tmp_path):
    summary = evaluate_model(
        model, ANSWERLESS, tmp_path, scorer=share_of, methods=["zero-shot", "softcot"], max_new_tokens=8
    )
    samples = [sample for sample in ResultFolder(tmp_path).samples() if sample["method"] == "softcot"]
    expected = [share_of([s["chains"][0]["text"]], [ANSWERLESS[int(s["id"]) - 1]["letter"]])[0] for s in samples]
    assert [sample["score"] for sample in samples] == expected and any(0 < score < 1 for score in expected)
    assert summary["methods"]["softcot"]["accuracy"] == pytest.approx(sum(expected) / 12)
    assert summary["settings"]["scorer"] == "share_of"


def test_a_scorer_that_raises_names_the_row_and_finished_work_is_kept(softcot, refused, saved, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ANSWERLESS))
    body = "def check(completions, question, **_):\n    return [{} for _ in completions]\n"
    (script := tmp_path / "scorer.py").write_text(body.format("1 / ('box 4' not in question[0])"))
    command = ["eval", saved, "--data", tmp_path / "rows.json", "--scorer", f"{script}:check", "--methods=softcot"]
    command += ["--batch-size=1", "--max-new-tokens=2", "--output-dir", tmp_path / "out"]
    line = refused(*command)
    before = (tmp_path / "out/samples.jsonl").read_text()
    assert "ZeroDivisionError" in line and "Row '5'" in line and before.count("\n") == 4
    script.write_text(body.format("1"))
    softcot(*command)
    after = (tmp_path / "out/samples.jsonl").read_text()
    assert after.startswith(before) and after.count("\n") == 12


@pytest.mark.parametrize("recipe", [None, "self-distill"])
def test_rows_without_answers_train_by_the_users_scorer(model, tmp_path, recipe):
    model.generation_config.eos_token_id, before = list(range(0, 400, 4)), model.projector.weight.clone()
    options = {"recipe": recipe, "scorer": share_of, "validation_rows": 2, "max_new_tokens": 8}
    trainer = train_projector(model, ANSWERLESS, args(tmp_path), **options)
    assert model.config.training["scorer"] == "share_of" and not model.projector.weight.equal(before)
    assert "a mean score of" in model.config.training["validation"][0]
    if recipe:
        samples = sorted(ResultFolder(tmp_path / "_samples/round-1").samples(), key=lambda sample: int(sample["id"]))
        finished = [[c for c in sample["chains"] if c["score"] and not c["truncated"]] for sample in samples]
        best = [min(chains, key=lambda c: (-c["score"], c["tokens"]))["text"].strip() for chains in finished if chains]
        assert replies(trainer) == best != []
    with pytest.raises(ValueError, match="gold learns from answers"):
        train_projector(model, ANSWERLESS, args(tmp_path / "gold"), **options | {"recipe": "gold"})


def test_each_validation_reaches_the_terminal_and_the_loggers(tiny, data, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))
    settings = {"max_steps": 2, "eval_steps": 1, "report_to": "tensorboard", "disable_tqdm": False}
    train_gold(model, data, args(tmp_path / "out", **settings), max_new_tokens=2)
    (events,) = tmp_path.glob("out/runs/*")
    logged = EventAccumulator(str(events)).Reload().Scalars("train/held_out_accuracy")
    assert [event.step for event in logged] == [0, 1, 2]
    shown = capsys.readouterr()
    assert shown.out.startswith("Training by the recipe gold, because it was asked for")
    for text in (
        "Validation at step 2: ",
        "Training by gold: ",
        "Answering held-out questions (zero-shot)",
        "The reply that it learns",
    ):
        assert text in shown.err
