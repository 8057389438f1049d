"""Replies that are held to JSON, checked by the package jsonschema, and the form that baselines are told."""

import json
from random import Random

import jsonschema
import pytest
from plain import QUESTIONS
from prompting.test_chats import FORMS, templated  # noqa: F401 (it is a fixture)

from engine.test_vllm_decoder import StandIn
from softcot_hf import SoftCoTForCausalLM, evaluate_model
from softcot_hf.engine import Engine, UnconstrainedReplyError
from softcot_hf.engine.constraints import JsonGrammar, Progress
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.scoring.schema import infer_schema, outline

FIELDS = {"queue": {"enum": ["billing", "répair"]}, "count": {"type": "integer", "minimum": 1, "maximum": 40}}
FIELDS["tags"] = {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 2}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["queue", "count"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "ticket", "schema": SCHEMA}}


@pytest.mark.parametrize(
    "options",
    [{}, {"num_chains": 6, "temperature": 2.0, "seed": 0}, {"num_beams": 2}, {"typical_p": 0.9, "num_chains": 2}],
    ids=str,
)
@pytest.mark.parametrize("backbone", ["llama", "qwen2"])
def test_every_finished_reply_fits_the_schema(pair, backbone, options):
    solutions = pair(backbone).solve(QUESTIONS[:2], response_format=FORMAT, max_new_tokens=200, **options)
    finished = [chain for solution in solutions for chain in solution.chains if not chain.truncated]
    for chain in finished:
        jsonschema.validate(json.loads(chain.text), SCHEMA)
        assert json.loads(chain.answer) == json.loads(chain.text)
    assert len(finished) >= len(solutions[0].chains)


def test_a_constraint_changes_only_its_own_chains_and_a_cut_reply_is_truncated(model):
    alone, options = model.solve(QUESTIONS[:1], response_format=FORMAT, max_new_tokens=9)[0], {"max_new_tokens": 9}
    assert alone == model.solve(QUESTIONS, response_format=FORMAT, **options)[0] and alone.chains[0].truncated
    assert model.solve(QUESTIONS, response_format={"type": "text"}, **options) == model.solve(QUESTIONS, **options)
    assert (
        model.solve(QUESTIONS[:1], response_format={"type": "json_object"}, **options)[0].chains[0].text.strip()[0]
        == "{"
    )


def test_a_reply_that_the_grammar_gives_up_on_is_not_called_finished(model, monkeypatch):
    allowed = JsonGrammar.allowed
    monkeypatch.setattr(
        JsonGrammar, "allowed", lambda own, replies, *rest: allowed(own, [[0, 0]] * len(replies), *rest)
    )
    (chain,) = model.solve(QUESTIONS[:1], response_format=FORMAT)[0].chains
    assert chain.truncated and len(chain.token_ids) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_thinking_model_is_held_from_where_its_answer_starts(templated, monkeypatch, form):  # noqa: F811
    template, specials, trained = FORMS[form]
    model = SoftCoTForCausalLM.from_models(
        templated(template, specials), method="prompt-tuning", labels=["spam", "ham"]
    )
    asked, decode = [], Engine.decode
    monkeypatch.setattr(Engine, "decode", lambda own, requests: asked.extend(requests) or decode(own, requests))
    number = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2]]}}}
    assert json.loads(model.solve(["Why?"], response_format=number)[0].chains[0].text) in ([1], [2])
    assert model.solve(["Why?"], constrain_labels=True)[0].chains[0].text in ("spam", "ham")
    assert all(model.tokenizer.decode(request.ids).endswith(trained.partition("The answer")[0]) for request in asked)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": "json"}, "response_format must be"),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, "response_format must be"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "uniqueItems"),
        ({"response_format": FORMAT, "constrain_labels": True}, "not to both"),
        ({"response_format": FORMAT, "eos_token_id": None}, "needs an end token"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_named(pair, options, message):
    with pytest.raises(ValueError, match=message):
        pair(labels=["a", "b"]).solve(["Why?"], **options)


def test_vllm_gets_the_schema_and_a_reply_that_ignores_it_is_an_error(serve, model):
    model.config.backbone_name_or_path, server = "tiny", serve(StandIn)
    options, server.bodies = {"response_format": FORMAT, "engine": "vllm", "base_url": server.url}, []

    def saying(text):
        ids = [*model.tokenizer.encode(text, add_special_tokens=False), model.tokenizer.eos_token_id]
        server.says = lambda body: [(0, ids, "stop")]
        return model.solve(["Why?"], **options)[0].answer

    assert saying('{"queue":"billing","count":2}') == '{"count": 2, "queue": "billing"}'
    assert server.bodies[0]["structured_outputs"] == {"json": SCHEMA}
    with pytest.raises(UnconstrainedReplyError, match="no JSON"):
        saying("It is billing.")


def random_value(draw, depth=0):
    kind = draw.randrange(4 if depth > 1 else 7)
    if kind < 4:
        return [None, draw.random() < 0.5, draw.randrange(9), draw.choice(["a", 'b"', "é"])][kind]
    if kind == 4:
        return [random_value(draw, depth + 1) for _ in range(draw.randrange(3))]
    return {key: random_value(draw, depth + 1) for key in draw.sample(["x", "y.z", "(w)"], draw.randrange(4))}


@pytest.mark.parametrize("seed", range(20))
def test_the_inferred_schema_lets_every_answer_be_written_as_it_is(model, seed):
    draw, tokenizer = Random(seed), model.tokenizer
    values = [random_value(draw) for _ in range(draw.randrange(1, 30))]
    grammar = JsonGrammar(schema := infer_schema(values), tokenizer, {tokenizer.eos_token_id})
    for value in values:
        jsonschema.validate(value, schema)
        ids = tokenizer.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False)
        grammar.allowed([ids], [progress := Progress()], set())
        assert progress.matcher.is_accepting(), (value, outline(schema))


def test_baselines_are_told_the_keys_and_every_method_gets_the_constraint(pair, tmp_path, monkeypatch):
    answers = [{"to": "ab"[n % 2], **({"n": n} if n % 3 else {})} for n in range(6)]
    rows = [{"question": f"Ticket {n}?", "answer": json.dumps(answer)} for n, answer in enumerate(answers)]
    model, asked, decode = pair(kind="json"), [], Engine.decode
    monkeypatch.setattr(Engine, "decode", lambda own, requests: asked.extend(requests) or decode(own, requests))
    options = {"methods": ["zero-shot", "softcot"], "max_new_tokens": 60, "progress": False}
    evaluate_model(model, rows, tmp_path / "held", constrain_json=True, **options)
    told = ['{"to": "a" | "b", "n"?: number}' in model.tokenizer.decode(request.ids) for request in asked]
    assert told == [True] * 6 + [False] * 6 and all(
        request.constraint.schema == infer_schema(answers) for request in asked
    )
    with pytest.raises(ValueError, match="constraint was"):
        evaluate_model(model, rows, tmp_path / "held", **options)

    # A folder whose zero-shot was begun without the keys goes on without them.
    evaluate_model(model, rows, folder := tmp_path / "earlier", **options)
    stored = json.loads((folder / "settings.json").read_text())
    del stored["settings"]["json_schema"]
    (folder / "settings.json").write_text(json.dumps(stored))
    ResultFolder(folder).revise(lambda sample: None if sample["id"] == "3" else sample)
    asked.clear()
    assert evaluate_model(model, rows, folder, **options)["complete"]
    assert len(asked) == 2 and "number" not in model.tokenizer.decode(asked[0].ids)
