"""The fields that are found in a task's answers, and the probes that fill them."""

import itertools
import json
from random import Random

import pytest
import torch
from scipy.optimize import approx_fprime

from softcot_hf import SoftCoTConfig
from softcot_hf.methods.probes import linear, sketcher
from softcot_hf.methods.probes.fields import Field, Found, locate, read_fields, stored_value_fields
from softcot_hf.methods.probes.finding import find_fields
from softcot_hf.methods.probes.reading import DEPTHS, Reading, Tokens
from softcot_hf.methods.probes.sketch import AnswerSplitter, sketch

WORDS = "red blue green big small ann bob cy di ed flo gus hal the a to of 7 12 305 48".split()
WIDTH = len(WORDS)


def reading(question):
    """A stand-in for an assistant, whose state at each depth says which word a token is."""
    words = question.split()
    ends = list(itertools.accumulate(len(word) + 1 for word in words))
    places = [(end - len(word) - 1, end - 1) for word, end in zip(words, ends, strict=True)]
    ids = [WORDS.index(word) for word in words]
    return Reading(Tokens(question, [], places), torch.eye(WIDTH)[ids].repeat(1, DEPTHS))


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
    return own, own.fit(map(reading, questions), answers)


def config_of(fields):
    return SoftCoTConfig(sketch_fields=json.loads(json.dumps([field.stored() for field in fields])))


def rebuilt(questions, answers):
    """Each answer as faultless probes would sketch it."""
    gold = AnswerSplitter(fields := find_fields(questions, answers))
    return [json.loads(sketch(fields, gold.found(q, a), q)) for q, a in zip(questions, answers, strict=True)]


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
        (("note",), "one", ('"..."',)),
    ]
    assert read_fields(config_of(found)) == found
    assert find_fields(["q"] * 30, [f"A reply of its own, number {i}." for i in range(30)]) == []


@pytest.mark.parametrize("seed", range(20))
def test_an_answers_own_values_sketch_that_answer(seed):
    random = Random(seed)

    def answer():
        people = [{"name": random.choice(WORDS[:-4]), "age": random.randint(1, 9)} for _ in range(random.randint(0, 3))]
        whole = {"ok": random.random() < 0.5, "people": people, "é": {"deep": {"tags": WORDS[: random.randint(0, 3)]}}}
        return {key: value for key, value in whole.items() if random.random() < 0.8}

    answers = [answer() for _ in range(200)]
    questions = [" ; ".join(f"{p['name']} ({p['age']})" for p in own.get("people", ())) for own in answers]
    assert json.dumps(rebuilt(questions, answers)) == json.dumps(answers)


def order(random):
    """Sizes repeat or are missing, a dish may come twice, and the question has each dish in the plural."""
    items, words = [], []
    for _ in range(random.randint(0, 4)):
        item = {"dish": random.choice(["tea", "soup", "pie"]), "size": random.choice(["small", "large", None])}
        item |= {"hot": item["dish"] != "pie", "with": random.sample(["salt", "milk", "jam"], random.randint(0, 2))}
        words.append(" ".join([item["size"] or "some", item["dish"] + "s", *item["with"]]))
        items.append({key: value for key, value in item.items() if value is not None})
    return "We would like to have " + ", and then after that ".join(words), {"order": items}


def pairs(random):
    names = random.sample(["Omar", "Lima", "Aiko", "Oslo"], random.randint(1, 3))
    return " and ".join(names), [[name, "person" if name in ("Omar", "Aiko") else "place"] for name in names]


def words(random):
    chosen = random.choices(WORDS[:5], k=random.randint(0, 4))
    return "take " + " ".join(chosen), {"taken": chosen}


SHAPES = {
    "order": order,
    "pairs": pairs,
    "repeated words": words,
    "multi-hot": lambda random: ("q", [random.randint(0, 1) for _ in range(4)]),
    "one-hot": lambda random: ("q", random.sample([0, 1], 2)),
    "matrix": lambda random: ("q", [[random.randint(0, 1) for _ in "ab"] for _ in "abc"]),
    "repeated classes": lambda random: ("q", random.choices(["B", "I"], k=random.randint(1, 5))),
    "unquoted objects": lambda random: (
        "q",
        [{"on": on, "good": random.random() < 0.5} for on in "xy"[: random.randint(0, 2)]],
    ),
    "a rare class": lambda random: ("q", {"code": f"c{random.randrange(10**6) if random.random() < 0.03 else 0}"}),
    "a default": lambda random: random.choice(
        [(f"{(n := random.randrange(999))} cups", {"n": n})] * 3 + [("a cup", {"n": 1})]
    ),
    "no person": lambda random: (
        random.choice(["on off", "on off", "?"]),
        {"microphone": random.choice(["on", "off"])},
    ),
    "other case": lambda random: ((dish := random.choice(["tea", "pie"])), {"dish": dish.title()}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gold_fields_rebuild_every_reply(shape):
    random = Random(0)
    questions, answers = zip(*(SHAPES[shape](random) for _ in range(200)), strict=True)
    assert rebuilt(questions, answers) == list(answers)


def test_thousands_of_values_are_all_kept():
    answers = [{"code": f"c{number // 2}"} for number in range(6000)]
    assert rebuilt(["q"] * 6000, answers) == answers
    assert len(find_fields(["q"] * 6000, [own["code"] for own in answers], labels=True)[0].values) == 3000


def test_what_the_fields_cannot_hold_is_marked_for_the_backbone():
    questions = [f"ref R{number}" for number in range(30)]
    answers = [{"ref": f"R{n}" if n % 5 else f"S{n}", f"key{n}": 1, "items": [{"id": f"R{n}"}]} for n in range(30)]
    answers[0]["items"].append({"id": "unnamed"})
    assert rebuilt(questions, answers)[0] == {"ref": "...", "items": [{"id": "R0"}, "..."], "...": "..."}


@pytest.mark.parametrize(
    ("key", "value"),
    [("to", "p{}@inn.example"), ("to", "+44 20 7946 000{}"), ("newCustomerId", "ann{}"), ("name", "Ann{}")],
)
def test_a_value_that_identifies_someone_is_copied_or_left_out_and_never_stored(key, value):
    answers = [{"ok": True, key: value.format(number % 5)} for number in range(60)]
    questions = [f"from {own[key]}" if number % 3 else "hello" for number, own in enumerate(answers)]
    assert rebuilt(questions, answers) == [own if n % 3 else {"ok": True} for n, own in enumerate(answers)]
    assert stored_value_fields(config_of(find_fields(questions, answers))) == []


def test_the_fields_whose_values_or_keys_are_stored_are_named():
    def named(answer, question="q {}"):
        rows = [(question.format(word), answer(word)) for word in ["ann", "bob", "cy"] * 10]
        return stored_value_fields(config_of(find_fields(*zip(*rows, strict=True))))

    assert named(lambda word: {"ok": True, "order": [{"dish": word, "size": "big"}]}) == ["order[].size"]
    assert named(lambda word: {"paid": {word: True}}) == ["paid.*"]
    assert named(lambda word: {"paid": {f"{word}@inn.example": True}}) == []  # such keys are left to the backbone
    assert stored_value_fields(config_of([Field((), "one", ('"a"',))])) == stored_value_fields(SoftCoTConfig()) == []


def test_a_value_is_located_as_whole_words_first():
    assert locate("art", "start the Art or art") == (17, 20) and locate("art", "start the Art") == (10, 13)
    assert locate(2, "at 12 for 2") == (10, 11) and locate("东京", "去东京吧") == (1, 3)
    assert [locate(value, "true (a") for value in (True, "", "(b")] == [None] * 3


def test_the_probes_pair_the_values_of_each_item_and_part_values_that_touch():
    def row(random):
        items = [{"who": random.choice(WORDS[5:9])} for _ in range(random.randint(1, 3))]
        for item in items:
            item |= {"class": "AB"[item["who"] in WORDS[5:7]]} | random.choice([{}, {"n": 7}, {"n": 12}])
        colours = random.choices(WORDS[:3], k=random.randint(1, 3))
        asked = " of the ".join(f"{item.get('n', 'a')} {item['who']}" for item in items)
        return f"{asked} to {' '.join(colours)}", {"items": items, "colours": colours}

    random = Random(0)
    own, _ = fitted(*zip(*(row(random) for _ in range(150)), strict=True))
    questions, answers = zip(*(row(random) for _ in range(30)), strict=True)
    assert [json.loads(own(reading(question)).text) for question in questions] == list(answers)


def test_the_probes_write_new_rows_and_copy_words_that_they_never_saw():
    own, _ = fitted(*task(200, 0))
    questions, answers = task(30, 1, names="gus hal")
    assert [json.loads(own(reading(question)).text) for question in questions] == answers


def test_training_meets_the_mistakes_of_probes_that_did_not_see_the_row():
    questions, labels = WORDS * 2, [f"label {i % 3}" for i in range(WIDTH)] * 2  # nothing here generalises
    own, unseen = fitted(questions, labels, True)
    assert [own(reading(question)).text for question in questions] == labels
    assert sum(unseen[question].text == label for question, label in zip(WORDS, labels, strict=False)) < WIDTH / 2


def test_rows_that_do_not_fit_in_memory_are_fitted_from_disk(monkeypatch):
    questions, answers = task(100, 0)
    in_memory, _ = fitted(questions, answers)
    monkeypatch.setattr(linear, "MEMORY_BYTES", 2**16)
    monkeypatch.setattr(sketcher, "_BLOCK_SIZE", 2**13)
    on_disk, unseen = fitted(questions, answers)
    assert len(unseen) == 20
    for ours, theirs in zip(on_disk.values(), in_memory.values(), strict=True):
        assert (ours.weight - theirs.weight).norm() < 0.1 * theirs.weight.norm()
    assert [json.loads(on_disk(reading(question)).text) for question in questions] == answers


def test_a_fit_is_the_least_penalised_logistic_loss():
    x = torch.randn(40, DEPTHS, generator=torch.Generator().manual_seed(0)) + 5
    labels = (x[:, 0] + x[:, 1].roll(1) > 10).long()
    probe = linear.OneProbe([Field((), "one", ("0",))], 1)
    gold = [[[Found("0")] * (1 - label)] for label in labels.tolist()]
    blocks = [linear.Block(x[part].clone, probe.loss([], gold[part])) for part in (slice(0, 9), slice(9, 40))]
    weight, bias = linear.regress(blocks, probe.weight, probe.bias, probe.penalty, lambda: None)
    variance = x.var(0, correction=0).double()

    def loss(flat):
        weight, bias = torch.tensor(flat[:-2]).view(2, -1), torch.tensor(flat[-2:])
        size = (weight.square() * (variance + variance.mean()) / 2 * DEPTHS).sum()
        return float(-(x.double() @ weight.T + bias).log_softmax(1)[range(40), labels].sum() + 0.005 * size)

    found = torch.cat([weight.flatten(), bias]).double().numpy()
    assert abs(approx_fprime(found, loss)).max() < 1e-3 * abs(approx_fprime(0 * found, loss)).max()


@pytest.mark.parametrize("length", range(5))
def test_the_tags_are_the_best_of_all_sequences(length):
    def score(logs, tags):
        switches = sum(a != b and max(a, b) < 2 for a, b in itertools.pairwise(tags))
        return sum(logs[i, tag] for i, tag in enumerate(tags)) - 3 * switches - tags.count(2)

    for logs in 3 * torch.randn(10, length, 3, generator=torch.Generator().manual_seed(0)):
        best = max(itertools.product(range(3), repeat=length), key=lambda tags: score(logs, tags))
        assert linear._likeliest_tags(logs) == list(best)


def test_a_value_is_found_in_a_question_that_the_tokenizer_has_composed():
    assert locate("Zoe\u0308", "Ask Zo\u00eb now") == (4, 7) and locate("Zoe\u0308", "Ask Zoe\u0308 now") == (4, 8)
