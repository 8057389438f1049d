"""Replies that are constrained to JSON, checked by the package jsonschema, and the form that baselines are told."""

import json
import tracemalloc
from random import Random

import jsonschema
import pytest
import torch
from llguidance import LLParserLimits
from plain import QUESTIONS
from prompting.test_chats import FORMS, templated  # noqa: F401 (it is a fixture)
from tiny import make_tokenizer, stock_model

from engine.test_engine import PROMPTS, drain, request, settings, tokens_of
from engine.test_json_schema import as_format
from engine.test_vllm_decoder import StandIn
from softcot_hf import SoftCoTForCausalLM, evaluate_model
from softcot_hf.engine import Engine, choosing, constraints, open_engine
from softcot_hf.engine.constraints import Choices, JsonGrammar, Progress, UnconstrainedReplyError
from softcot_hf.engine.json_schema import SchemaError
from softcot_hf.evaluation.results import ResultFolder
from softcot_hf.scoring.schema import infer_schema, outline
from softcot_hf.utils.thinking import THINKING_MARKERS, after_thinking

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


def test_a_wide_schema_is_written_and_one_that_is_too_wide_is_reported_as_that(model, monkeypatch):
    schema = {"type": "object", "properties": {f"k{n}": {"type": "boolean"} for n in range(600)}}
    options = {"response_format": as_format(schema | {"additionalProperties": False}), "max_new_tokens": 6}
    (chain,) = model.solve(["Why?"], **options)[0].chains
    assert len(chain.token_ids) == 6 or json.loads(chain.text) == {}
    monkeypatch.setattr(constraints, "_LIMITS", LLParserLimits(max_items_in_row=100))
    with pytest.raises(SchemaError, match="too wide"):
        model.solve(["Why?"], **options)


@pytest.mark.parametrize("upper", ["maximum", "exclusiveMaximum"])
@pytest.mark.parametrize("lower", ["minimum", "exclusiveMinimum"])
def test_the_grammar_allows_exactly_the_numbers_within_narrow_bounds(lower, upper):
    tokenizer = make_tokenizer("llama")
    numbers = ["0", "0.0", "-0", "0.00001", "0.05", "0.1", "0.9", "0.99", "1", "1.0", "2", "2.1", "2.5"]
    numbers += ["-0.2", "-0.9", "-1", "-2", "-2.1"]
    for low, high in [(0, 0.1), (0, 1), (2, 2.5), (-0.5, 0), (-1, 0), (-2.5, -2), (-0.5, 0.5), (0, 5)]:
        schema = {"type": "number", lower: low, upper: high}
        start = JsonGrammar(schema, tokenizer, {tokenizer.eos_token_id})._start
        for number in numbers:
            matcher, fits = start.deep_copy(), jsonschema.Draft202012Validator(schema).is_valid(json.loads(number))
            allowed = matcher.consume_tokens(tokenizer.encode(number, add_special_tokens=False))
            # A number that fits need not be allowed in every spelling.
            if not (fits and number in ("-0", "0.0", "1.0")):
                assert (allowed and matcher.is_accepting()) == fits, (schema, number)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        *((schema, "must be strings") for schema in ({"$schema": 3}, {"$schema": ["x"]}, {"$id": 3, "const": 1})),
        *((schema, "would round") for schema in ({"const": 2**53 + 1}, {"items": {"enum": ["a", -(10**30)]}})),
    ],
)
def test_a_schema_that_no_reply_could_pass_is_refused_before_any_is_written(schema, cause):
    tokenizer = make_tokenizer("llama")
    with pytest.raises(SchemaError, match=cause):
        JsonGrammar(schema, tokenizer, {tokenizer.eos_token_id})


@pytest.mark.parametrize("backbone", ["llama", "qwen2"])
def test_a_schema_may_spell_a_special_token(pair, backbone):
    model = pair(backbone)
    for token in (model.tokenizer.eos_token, model.tokenizer.convert_ids_to_tokens(model.slot_id)):
        (solution,) = model.solve(["Why?"], num_chains=3, top_k=0, response_format=as_format({"const": [token]}))
        assert [json.loads(chain.text) for chain in solution.chains] == [[token]] * 3


@pytest.mark.parametrize("marker", THINKING_MARKERS)
def test_json_that_quotes_a_thinking_marker_keeps_it(marker):
    for value in ({"bug": f'it prints "{marker}", twice'}, [1, marker], {marker: "a, "}, marker):
        for text in (json.dumps(value), json.dumps(value, indent=1), f"```json\n{json.dumps(value)}\n```"):
            thinking = '<think>She said: "no.</think>', '<|channel|>analysis<|message|>"<|channel|>final<|message|>'
            assert [after_thinking(start + text) for start in ("", *thinking)] == [text] * 3
            assert after_thinking(f"<think>It may be:\n{text}") is None


def test_solve_gives_the_answer_of_json_that_quotes_a_thinking_marker(model):
    value = {"bug": "</think> comes before <think>"}
    (solution,) = model.solve(["Why?"], response_format=as_format({"const": value}))
    assert json.loads(solution.answer) == value and not solution.chains[0].truncated


def test_a_cut_reply_that_breaks_the_schema_gives_no_answer(model):
    (solution,) = model.solve(["Why?"], response_format=as_format({"const": 1234567890}), max_new_tokens=3)
    assert solution.chains[0].text.strip().isdigit() and solution.chains[0].truncated and solution.answer is None


def test_a_reply_that_breaks_the_schema_is_discarded_and_the_other_rows_go_on(model, monkeypatch, tmp_path):
    def ignoring_the_schema(own, schema, *arguments):
        build(own, {"enum": [1, 2]}, *arguments)
        own.validator = constraints.ReplyValidator(schema)

    build, options = JsonGrammar.__init__, {"response_format": as_format({"const": 2}), "temperature": 50.0}
    monkeypatch.setattr(JsonGrammar, "__init__", ignoring_the_schema)
    with pytest.warns(UserWarning, match="2 was expected"):
        solutions = model.solve(QUESTIONS, num_chains=8, seed=0, **options)
    found = {(chain.answer, chain.truncated, bool(chain.error)) for own in solutions for chain in own.chains}
    assert found == {("2", False, False), (None, True, True)} and {own.answer for own in solutions} == {"2"}

    rows = [{"question": question, "answer": 1} for question in QUESTIONS]
    with pytest.warns(UserWarning, match="2 was expected"):
        evaluate_model(model, rows, tmp_path, methods=["softcot"], num_chains=8, progress=False, **options)
    assert [sample["answer"] for sample in ResultFolder(tmp_path).samples()] == ["2"] * len(rows)


class Broken(Choices):
    def allowed(self, *_):
        raise ZeroDivisionError


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"do_sample": True, "top_k": 0}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_row_for_which_no_token_can_be_chosen_fails_alone(model_type, options, monkeypatch):
    def overflowing(scores, chains):
        scores[[row for row, chain in enumerate(chains) if chain.request is bad[0] and chain.tokens]] = torch.nan
        return apply_rules(scores, chains)

    model, shared, apply_rules = stock_model(model_type), settings(**options), choosing.apply_rules
    good, engine = request(model, PROMPTS[0], shared), open_engine(model)
    engine.add(good)
    alone = tokens_of(drain(engine), 0)
    bad = [
        request(model, PROMPTS[0], shared, [0]),
        request(model, PROMPTS[1], shared, constraint=Choices(["past the vocabulary"], [[9000]])),
        request(model, PROMPTS[2], settings(**options), constraint=Broken(["x"], [[5]])),
    ]
    monkeypatch.setattr(choosing, "apply_rules", overflowing)
    ids, events = [engine.add(one) for one in (*bad, good)], drain(engine)
    errors = {event.request_id: type(event.error) for event in events if event.error}
    assert errors == dict(zip(ids[:3], (ValueError, ValueError, ZeroDivisionError), strict=True))
    assert tokens_of(events, ids[3]) == alone and len(alone) > 1


def test_a_long_label_takes_memory_in_proportion_to_its_length():
    choices = Choices(["long", "short"], [[5] * 5000, [5, 6]])
    tracemalloc.start()
    bits = choices.allowed([[5], [5] * 5000], [Progress()] * 2, {1})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bits.tolist() == [[1 << 5 | 1 << 6], [1 << 1]] and peak < 1000 * 5000


@pytest.mark.parametrize("name", ["num_chains", "num_beams"])
def test_a_huge_count_is_refused_at_once(model, name):
    with pytest.raises(ValueError, match=f"{name} must be at most 10,000"):
        model.solve(["Why?"], **{name: 10**9})


@pytest.mark.parametrize("form", FORMS)
def test_a_thinking_model_is_constrained_from_where_its_answer_starts(templated, monkeypatch, form):  # noqa: F811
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
    with pytest.warns(UserWarning, match=r"at \$.count: 41 is greater"):
        assert saying('{"queue":"billing","count":41}') is None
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
    evaluate_model(model, rows, tmp_path / "constrained", constrain_json=True, **options)
    told = ['{"to": "a" | "b", "n"?: number}' in model.tokenizer.decode(request.ids) for request in asked]
    assert told == [True] * 6 + [False] * 6 and all(
        request.constraint.schema == infer_schema(answers) for request in asked
    )
    with pytest.raises(ValueError, match="constraint was"):
        evaluate_model(model, rows, tmp_path / "constrained", **options)

    # A folder whose zero-shot was begun without the keys goes on without them.
    evaluate_model(model, rows, folder := tmp_path / "earlier", **options)
    stored = json.loads((folder / "settings.json").read_text())
    del stored["settings"]["json_schema"]
    (folder / "settings.json").write_text(json.dumps(stored))
    ResultFolder(folder).revise(lambda sample: None if sample["id"] == "3" else sample)
    asked.clear()
    assert evaluate_model(model, rows, folder, **options)["complete"]
    assert len(asked) == 2 and "number" not in model.tokenizer.decode(asked[0].ids)
