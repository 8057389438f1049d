"""The fields that are found in a task's answers, and the probes that fill them."""

import itertools
import json
from random import Random

import pytest
import torch
from scipy.optimize import approx_fprime

from softcot_hf.probing import probes, sketcher
from softcot_hf.probing.fields import Field, find_fields, locate, sketch, values_of
from softcot_hf.probing.reading import DEPTHS, Reading, Tokens

WORDS = "red blue green big small ann bob cy di ed flo gus hal the a to of 7 12 305 48".split()
WIDTH = len(WORDS)


def reading(question):
    """A stand-in for an assistant, whose state at each depth says which word a token is."""
    words = question.split()
    ends = list(itertools.accumulate(len(word) + 1 for word in words))
    places = [(end - len(word) - 1, end - 1) for word, end in zip(words, ends, strict=True)]
    ids = [WORDS.index(word) for word in words]
    return Reading(Tokens(question, ids, places), torch.eye(WIDTH)[ids].repeat(1, DEPTHS))


def task(count, seed, names="ann bob cy di ed flo"):
    random, rows = Random(seed), []
    for _ in range(count):
        colours = [colour for colour in ("red", "blue", "green") if random.random() < 0.4]
        size, name, number = random.choice(["big", "small"]), random.choice(names.split()), random.choice(WORDS[-4:])
        parts = [*colours, size, f"to {name} of", number, "the a"]
        answer = {
            "size": size.upper()[:2],
            "tags": [f"is_{c}" for c in colours],
            "order": {"to": name, "n": int(number)},
        }
        rows.append((" ".join(random.sample(parts, len(parts))), answer))
    return map(list, zip(*rows, strict=True))


def fitted(questions, answers, labels=False):
    own = sketcher.Sketcher(find_fields(questions, answers, labels), WIDTH)
    return own, own.fit(map(reading, questions), list(map(values_of, answers)))


def test_each_field_gets_the_probe_that_suits_its_values():
    answers = [
        {"queue": "ab"[i % 2] * 3, "id": f"X{i}" if i % 3 else None, "tags": ["uu", "vv"][i % 2 :], "note": f"No {i}"}
        for i in range(30)
    ]
    found = find_fields([f"about X{i}" for i in range(30)], answers)
    assert [(field.path, field.probe, field.values) for field in found if field.values not in (("{}",), ("[]",))] == [
        (("queue",), "one", ('"aaa"', '"bbb"')),
        (("id",), "span", ()),
        (("id",), "one", ("null",)),
        (("tags", None), "some", ('"uu"', '"vv"')),
        (("note",), "some", ('"..."',)),
    ]
    assert [Field.from_stored(json.loads(json.dumps(field.stored()))) for field in found] == found
    assert find_fields(["q"] * 30, [f"A reply of its own, number {i}." for i in range(30)]) == []


@pytest.mark.parametrize("seed", range(20))
def test_an_answers_own_values_sketch_that_answer(seed):
    random = Random(seed)

    def answer():
        people = [{"name": random.choice(WORDS), "age": random.randint(1, 9)} for _ in range(random.randint(0, 3))]
        whole = {"ok": random.random() < 0.5, "people": people, "é": {"deep": {"tags": WORDS[: random.randint(0, 3)]}}}
        return {key: value for key, value in whole.items() if random.random() < 0.8}

    answers = [answer() for _ in range(200)]
    fields = find_fields(list(map(json.dumps, answers)), answers)
    for own in answers:
        written = sketch(fields, [field.held_by(values_of(own)) for field in fields])
        assert written == json.dumps(own, ensure_ascii=False)


def test_a_value_is_located_as_whole_words_first():
    assert locate('"art"', "start the Art or art") == (17, 20) and locate('"art"', "start the Art") == (10, 13)
    assert locate("2", "at 12 for 2") == (10, 11) and locate('"东京"', "去东京吧") == (1, 3)
    assert [locate(value, "true (a") for value in ("true", '""', '"(b"')] == [None] * 3


def test_the_probes_write_new_rows_and_copy_words_that_they_never_saw():
    own, _ = fitted(*task(200, 0))
    questions, answers = task(30, 1, names="gus hal")
    assert [json.loads(own(reading(question))) for question in questions] == answers


def test_training_meets_the_mistakes_of_probes_that_did_not_see_the_row():
    questions, labels = WORDS * 2, [f"label {i % 3}" for i in range(WIDTH)] * 2  # nothing here generalises
    own, unseen = fitted(questions, labels, True)
    assert [own(reading(question)) for question in questions] == labels
    assert sum(unseen[question] == label for question, label in zip(WORDS, labels, strict=False)) < WIDTH / 2


def test_rows_past_the_budget_are_left_to_the_fitted_probes(monkeypatch):
    monkeypatch.setattr(sketcher, "MAX_TOKENS", 800)
    questions, answers = task(200, 0)
    own, unseen = fitted(questions, answers)
    assert 80 < len(unseen) < 120 and json.loads(own(reading(questions[-1]))) == answers[-1]


def test_a_fit_is_the_least_penalised_logistic_loss():
    x = torch.randn(40, DEPTHS, generator=torch.Generator().manual_seed(0)) + 5
    labels = (x[:, 0] + x[:, 1].roll(1) > 10).long()
    probe = probes.OneProbe([Field((), "one", ("0",))], 1)
    probe.fit(x.split(1), [], [{(): ["0"] * (1 - label)} for label in labels.tolist()])
    variance = x.var(0, correction=0).double()

    def loss(flat):
        weight, bias = torch.tensor(flat[:-2]).view(2, -1), torch.tensor(flat[-2:])
        size = (weight.square() * (variance + variance.mean()) / 2 * DEPTHS).sum()
        return float(-(x.double() @ weight.T + bias).log_softmax(1)[range(40), labels].sum() + 0.005 * size)

    found = torch.cat([probe.weight.flatten(), probe.bias]).double().numpy()
    assert abs(approx_fprime(found, loss)).max() < 1e-3 * abs(approx_fprime(0 * found, loss)).max()


@pytest.mark.parametrize("length", range(5))
def test_the_tags_are_the_best_of_all_sequences(length):
    def score(logs, tags):
        switches = sum(a != b and max(a, b) < 2 for a, b in itertools.pairwise(tags))
        return sum(logs[i, tag] for i, tag in enumerate(tags)) - 3 * switches - tags.count(2)

    for logs in 3 * torch.randn(10, length, 3, generator=torch.Generator().manual_seed(0)):
        best = max(itertools.product(range(3), repeat=length), key=lambda tags: score(logs, tags))
        assert probes._likeliest_tags(logs) == list(best)
