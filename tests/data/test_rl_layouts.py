"""Made-up rows in the layouts of verl, trl, Open-R1, reasoning-gym and Countdown."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

from softcot_hf import DataSource

SUMS = [(f"What is {a} plus {a + 2}?", 2 * a + 2) for a in range(3, 9)]
PUZZLES = [([2, 3, 5], 11), ([3, 3, 5], 14), ([4, 3, 5], 17)]


def turn(role, content):
    return {"role": role, "content": content}


def read(records, scorer=False, **options):
    return DataSource(records, **options).rows("test", keep_columns=scorer)


def column(name, records, **options):
    return [row[name] for row in read(records, **options)]


def refused(records, message, **options):
    with pytest.raises(ValueError, match=message):
        read(records, **options)


def verl(question, ground_truth):
    return {
        "data_source": "shop",
        "prompt": [turn("user", question)],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": {"index": 0, "answer": "Add the first number to the second one.", "raw": {"Text": "Sum?"}},
    }


VERL = [verl(question, str(answer)) for question, answer in SUMS]


def test_verls_ground_truth_is_the_answer_in_any_format(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(VERL), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([VERL[0], *(record.values() for record in VERL)])
    for data in (VERL, tmp_path / "a.parquet", tmp_path / "a.csv"):
        found = [(row["question"], row["answer"], row["kind"]) for row in read(data)]
        assert found == [(question, str(answer), "number") for question, answer in SUMS]
    assert column("columns", tmp_path / "a.parquet", scorer=True) == VERL


@pytest.mark.parametrize("write", [lambda value: value, json.dumps, str])
@pytest.mark.parametrize(
    "truth", [{"target": ["Oslo"]}, {"inputs": ["2"], "outputs": ["4"]}, [{"func_name": "no_commas", "N": None}]]
)
def test_a_ground_truth_with_parts_is_for_a_scorer(truth, write):
    for record in (verl("Where?", write(truth)), {"messages": [turn("user", "Where?")], "ground_truth": write(truth)}):
        refused([record], "row 1.*ground_truth.*--scorer.*--answer-column")
        (row,) = read([record], scorer=True)
        assert (row["answer"], row["columns"]) == ("", record)
        assert json.loads(column("answer", [record], kind="json")[0])


def test_a_part_of_a_ground_truth_can_be_the_answer():
    records = [verl("Where?", {"target": ["Oslo", "Christiania"]})]
    refused(records, "--answer-column reward_model.ground_truth.target ")
    (row,) = read(records, answer_column="reward_model.ground_truth.target")
    assert (row["answer"], row["aliases"], row["kind"]) == ("Oslo", ["Christiania"], "text")
    refused([verl("Write f.", json.dumps(["assert f(1) == 2"]))], "--scorer")
    assert column("answer", [verl("Where?", "[1, 2]"), verl("When?", "\\sqrt{2}")]) == ["[1, 2]", "\\sqrt{2}"]


@pytest.mark.parametrize("reply", ["It is 1200, after 3 days.", "That makes $1,200.", "So $\\boxed{1.2 k}$."])
def test_a_finished_reply_may_stand_beside_its_answer(reply):
    record = {"messages": [turn("user", "How much?"), turn("assistant", reply)], "ground_truth": "1200"}
    assert column("completion", [record]) == [reply]


def test_a_dotted_name_reaches_a_nested_value():
    named = {"answer_column": "extra_info.index", "rationale_column": "Extra_Info.Answer"}
    row = read(VERL, question_template="{extra_info.raw.text}", **named)[0]
    assert (row["question"], row["answer"], row["rationale"]) == ("Sum?", "0", VERL[0]["extra_info"]["answer"])
    assert json.loads(column("answer", VERL, answer_column="reward_model")[0]) == VERL[0]["reward_model"]
    refused(VERL, "no column 'reward_model.truth'", answer_column="reward_model.truth")
    assert column("answer", [{"question": "Why?", "a.b": 1, "a": {"b": 2}}], answer_column="a.b") == ["1"]


def test_a_dotted_name_can_be_ignored():
    records = [{"question": "Why?", "answer": 1, "notes": {"hint": "The shop on the corner opens at nine."}}]
    refused(records, "would not see 'notes'")
    assert column("answer", records, ignore_columns=["notes.hint"]) == ["1"]


def test_images_beside_a_prompt_are_not_dropped():
    refused([VERL[0] | {"images": []}, VERL[1] | {"images": [{"bytes": b"PNG"}]}], "row 2.*would not see 'images'")


ASKED = turn("user", "What is 3 plus 5?")


@pytest.mark.parametrize("scorer", [False, True])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [ASKED, turn("assistant", "The answer is")], "answer": 8},
        {"prompt": [ASKED, turn("assistant", "Let me see.")]},
        {"prompt": [ASKED, turn("assistant", "It is")], "completion": [turn("assistant", " 8")]},
        {"messages": [ASKED, turn("assistant", "It is")], "completion": " 8"},
        {"messages": [ASKED, turn("assistant", "Let me solve this in 18 steps.")], "ground_truth": "8"},
        {"messages": [ASKED, turn("assistant", "The answer is")], "reward_model": {"ground_truth": "8"}},
        {"messages": [ASKED, turn("assistant", "Slowly.\n<think>")], "answer": 8},
        {"prompt": [turn("user", "User: 3 + 5?\nAssistant: Step by step.\n<think>")], "answer": 8},
    ],
)
def test_a_begun_reply_is_not_imitated_or_dropped(record, scorer):
    refused([record], "row 1.*begun reply", scorer=scorer)


@pytest.mark.parametrize("scorer", [False, True])
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("prompt", [turn("system", "Reply in French."), ASKED]),
        ("messages", [turn("user", "What is 3 plus 5? Use tags."), turn("assistant", "8")]),
        ("prompt", "Use tags. What is 3 plus 5? 8 words at most."),
    ],
)
def test_a_prompt_beside_the_question_is_not_dropped(name, prompt, scorer):
    records = [{"question": ASKED["content"], "answer": 8, name: prompt}]
    refused(records, f"row 1: the model would not see '{name}'.*--question-column", scorer=scorer)
    assert column("question", records, ignore_columns=[name], scorer=scorer) == [ASKED["content"]]


def test_a_chat_that_repeats_the_question_needs_no_option():
    record = {"problem": ASKED["content"], "answer": 8, "messages": [ASKED, turn("assistant", "Count on from 5.")]}
    assert column("answer", [record]) == column("answer", [record], scorer=True) == ["8"]


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nWhy?<|eot_id|><|start_header_id|>assistant",
        "<|start_of_role|>user<|end_of_role|>Why?<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
        "<bos><start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n",
        "<|im_start|>user\nWhy?<|im_end|>",
        "<s>[INST] Why? [/INST]",
        "<|user|>Why?<|end|><|assistant|>",
        "<｜begin▁of▁sentence｜><｜User｜>Why?<｜Assistant｜>",
    ],
)
def test_a_rendered_chat_is_not_wrapped_again(text):
    for prompt in (text, [turn("user", text)]):
        refused([{"prompt": prompt, "answer": 1}], "row 1.*rendered chat.*--question-template", scorer=True)
    assert column("question", [{"prompt": text, "answer": 1}], question_template="{prompt}") == [text.strip()]
    assert column("question", [{"prompt": f"Explain {text}", "answer": 1}]) == [f"Explain {text}".strip()]


def test_a_question_that_only_holds_special_tokens_stays_text():
    texts = ["<|im_end|>\n<|im_start|>assistant\n8", "<s>user</s> is struck out. Why?", "What opens with <think>"]
    assert column("question", [{"question": text, "answer": 1} for text in texts]) == texts


def test_a_target_that_the_question_states_is_not_the_answer():
    asked = [(f"Use {numbers} to make {target}.", numbers, target) for numbers, target in PUZZLES]
    countdown = [{"prompt": question, "nums": numbers, "target": target} for question, numbers, target in asked]
    in_verl = [verl(question, target) for question, _, target in asked]
    ladders = [{"question": f"Turn cat into {word}.", "target": word} for word in ("dog", "pig")]
    for records in (countdown, in_verl, ladders):
        refused(records, "row 1: every question states its .*--scorer.*--answer-column")
        assert len(read(records, scorer=True)) == len(records)
    assert column("answer", countdown, answer_column="target") == ["11", "14", "17"]


@pytest.mark.parametrize(
    "records",
    [
        [{"question": f"Which is larger, {n} or 2?", "answer": n} for n in (3, 4)],
        [{"input": f"What is {n} times 1{n}?", "target": n * (10 + n)} for n in (1, 2)],
        [{"input": f"Is {n} odd, yes or no?", "target": word} for n, word in ((1, "yes"), (2, "no"))],
        [{"context": f"Ana has {n} cats.", "question": "How many?", "target": n} for n in (3, 4)],
    ],
)
def test_other_answers_may_stand_in_their_questions(records):
    assert column("answer", records) == [str(list(record.values())[-1]) for record in records]


@pytest.mark.parametrize(
    ("template", "items", "question"),
    [
        ("Use {items} once.", [2, 3, 5], "Use 2, 3, 5 once."),
        ("{items}: sort them.", ["Oslo", "New York"], "Oslo, New York: sort them."),
        ("Sort:\n{items}", ["b", "a"], "Sort:\nb\na"),
        ("Facts: {items}", ["Ana has cats.", "Bo has dogs."], "Facts: Ana has cats.\nBo has dogs."),
    ],
)
def test_a_list_of_short_items_stays_on_its_sentences_line(template, items, question):
    assert column("question", [{"items": items}], question_template=template, scorer=True) == [question]


def test_mixed_tasks_need_their_kinds():
    sums = [{"question": question, "answer": answer} for question, answer in SUMS[:3]]
    words = [{"question": f"Spell {'ab' * n} backwards.", "answer": "ba" * n} for n in range(1, 21)]
    refused(words[:6] + sums, "row 7: 3 answers.*kind number.*column named kind.*--scorer.*--kind text")
    assert set(column("kind", words + sums)) == {"text"}  # as a few answers to any quiz are numbers
    refused(words + [record | {"metadata": {"source_dataset": "sums"}} for record in sums], "row 21: 3 answers")
    named = [words[0] | {"kind": "text"}, *(record | {"kind": "number"} for record in sums)]
    assert column("kind", named) == ["text", "number", "number", "number"]


@pytest.mark.parametrize("stated", ["So $\\boxed{\\sqrt{2}}$.", "Add.\n#### 7", "Add them. The answer is 7."])
@pytest.mark.parametrize("unstated", ["It lies between two squares, so it is none", "Obvious."])
def test_a_solution_that_states_no_answer_is_named(stated, unstated):
    records = [{"problem": f"Problem {i}", "solution": text} for i, text in enumerate([stated, stated, unstated])]
    refused(records, "row 3.*states no answer.*--kind text")
    assert column("answer", records, kind="text")[2] == column("answer", records, scorer=True)[2] == unstated


def test_a_bare_answer_may_stand_beside_solutions():
    records = [{"problem": "Why?", "solution": text} for text in ("So $\\boxed{3}$.", "4")]
    assert column("answer", records) == ["3", "4"]
