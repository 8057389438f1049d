import hashlib
import re

import pytest

from softcot_hf.data.splits import find_leaks, fingerprint, hold_out_rows, row_key, training_hashes


def chat(question, system=None):
    return {"question": question, "earlier_turns": [{"role": "system", "content": system}] if system else []}


def coarse_hash(question):
    """What released folders hold in `training_questions.txt`."""
    return hashlib.sha256(re.sub(r"\s|[.,?!](?!\d)", "", question.casefold()).encode()).hexdigest()[:12]


def invoices(numbers):
    return [chat("What is the total?", f"Invoice {i}: {i + 10} euros.") for i in numbers]


QUESTIONS = [f"Add {i}, {i + 100} and 7." for i in range(40)]


@pytest.mark.parametrize(
    "pair",
    [
        ("Add 1, 23.", "Add 12, 3."),
        ("Sort 1 23", "Sort 12 3"),
        ("Sort 1, -2", "Sort 1 - 2"),
        ("Take 1 .5", "Take 1.5"),
        ("What is 5!?", "What is 5?"),
        ("Is x != y?", "Is x = y?"),
    ],
)
def test_spacing_and_punctuation_count_where_they_change_the_mathematics(pair):
    assert coarse_hash(pair[0]) == coarse_hash(pair[1])
    assert row_key(chat(pair[0])) != row_key(chat(pair[1]))


def test_other_spacing_and_punctuation_do_not_count():
    assert row_key(chat("yes  please.")) == fingerprint("Yes, please!") == coarse_hash("Yes please")
    assert fingerprint("Add 1, 23.") == fingerprint("add 1 ,  23")


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_the_same_words_after_another_turn_are_another_question(role):
    rows = [{"question": "How much?", "earlier_turns": [{"role": role, "content": f"Bill {i}"}]} for i in range(20)]
    trained, held = hold_out_rows(rows + rows)
    assert len(set(map(row_key, rows))) == 20 and (len(trained), len(held)) == (36, 2)


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_the_rows_with_the_lowest_coarse_hashes_are_held_out(system):
    held = hold_out_rows([chat(question, system) for question in QUESTIONS])[1]
    assert [QUESTIONS[i] for i in held] == sorted(QUESTIONS, key=coarse_hash)[:4]


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize(
    "hashes",
    [
        set(map(coarse_hash, QUESTIONS[:2])),
        set(map(fingerprint, QUESTIONS[:2])),
        training_hashes([chat(question, "Show your work.") for question in QUESTIONS[:2]]),
    ],
    ids=["released folder", "stock Trainer", "run"],
)
def test_a_leak_is_found_whatever_system_turn_the_task_has(hashes, system):
    assert find_leaks([chat(question, system) for question in QUESTIONS[1:3]], hashes) == [True, False]


def test_a_chat_about_another_document_is_no_leak():
    read_by_the_model = {fingerprint("What is the total?")}
    hashes = training_hashes(invoices(range(5))) | read_by_the_model
    assert find_leaks(invoices([4, 5]), hashes) == [True, False]
    assert find_leaks(invoices([5]), hashes) == [False]
    assert find_leaks(invoices([5, 6]), read_by_the_model) == [False, False]


def test_other_numbers_with_the_same_digits_are_no_leak():
    assert find_leaks([chat("Add 12, 3.")], training_hashes([chat("Add 1, 23.")])) == [False]
