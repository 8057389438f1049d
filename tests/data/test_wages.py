import re

import pytest

from softcot_hf import load_task


def week(question):
    """The job, hours, evening shifts and meals that a question states."""
    job = re.search("cleaner|server|cook", question)[0]
    hours = int("".join(re.search(r"(\d+) hours|hours: (\d+)", question).groups("")))
    counts = (re.search(rf"(\d|no) {thing}", question)[1] for thing in ("evening", "staff meal"))
    return job, hours, *(int(count.replace("no", "0")) for count in counts)


def wording(question):
    words = re.sub(r"\d+|\bno\b|cleaner|server|cook|\b[A-Z]\w+|(?<=shift)s|(?<=meal)s", "", question)
    return " ".join(words.split())


@pytest.mark.parametrize("split, count, wordings", [("train", 400, 8), ("test", 120, 4)])
def test_each_answer_and_each_step_follows_the_policy(split, count, wordings):
    rows = load_task("wages", split).to_list()
    assert len(rows) == count and len({wording(row["question"]) for row in rows}) == wordings
    for row in rows:
        (policy,) = row["earlier_turns"]
        assert policy["role"] == "system"
        assert re.findall(r"\d+", policy["content"]) == ["9", "11", "14", "5", "12", "20", "3"]
        job, hours, evenings, meals = week(row["question"])
        pay = hours * {"cleaner": 9, "server": 11, "cook": 14}[job] + 5 * evenings + 20 * (hours > 12) - 3 * meals
        assert (row["answer"], row["kind"]) == (str(pay), "number") and row["rationale"].endswith(f"= {pay}.")
        steps = re.findall(r"(\d+) ([-+*]) (\d+) = (\d+)", row["rationale"])
        assert len(steps) == 6
        for a, sign, b, result in steps:
            assert {"+": int(a) + int(b), "-": int(a) - int(b), "*": int(a) * int(b)}[sign] == int(result)


@pytest.mark.parametrize("part", [week, wording])
def test_the_test_split_shares_no_week_or_wording_with_training(part):
    train, test = (set(map(part, load_task("wages", split)["question"])) for split in ("train", "test"))
    assert not train & test
