"""Generated one-step word problems, for the demo and for tests."""

import operator
from random import Random

# In each list, the last three wordings are kept for the test split.
_WORDINGS = {
    "+": [
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "A box holds {a} {things} and a bag holds {b} {things}. How many {things} are there altogether?",
        "{name} found {a} {things} on Monday and {b} on Tuesday. How many {things} did {name} find in all?",
        "{name} has {a} {things}. {other} has {b} more than {name}. How many {things} does {other} have?",
        "After giving away {b} {things}, {name} has {a} left. How many {things} did {name} start with?",
        "There are {a} {things} on a table. {name} puts {b} more on it. How many {things} are on the table?",
        "{other} hands {name} {b} {things}. {name} already had {a}. How many {things} has {name} got now?",
        "A shop sold {a} {things} before noon and {b} after noon. How many {things} did it sell that day?",
        "{name} packed {a} {things} and {other} packed {b}. How many {things} did the two of them pack?",
    ],
    "-": [
        "{name} has {a} {things} and gives {b} to {other}. How many {things} does {name} have left?",
        "A shelf held {a} {things}. {name} took {b} of them. How many {things} remain on the shelf?",
        "{name} has {a} {things} and {other} has {b}. How many more {things} does {name} have than {other}?",
        "{name} needs {a} {things} and has {b} so far. How many more {things} does {name} need?",
        "Of {a} {things}, {b} are new and the rest are old. How many {things} are old?",
        "{name} has {a} {things}. {other} has {b} fewer than {name}. How many {things} does {other} have?",
        "{name} brought {a} {things} to a fair and sold {b}. How many {things} were not sold?",
        "A drawer had {a} {things} in it until {name} lost {b}. How many {things} are still there?",
        "{name} and {other} own {a} {things} between them. {name} owns {b}. How many does {other} own?",
    ],
    "*": [
        "{name} has {a} boxes with {b} {things} in each. How many {things} does {name} have?",
        "{name} makes {b} {things} every day. How many {things} does {name} make in {a} days?",
        "There are {a} rows of {things}, with {b} in each row. How many {things} are there?",
        "{name} buys {a} {things} for {b} dollars each. How many dollars does {name} spend?",
        "{name} has {a} {things}. {other} has {b} times as many. How many {things} does {other} have?",
        "{name} gives {b} {things} to each of {a} friends. How many {things} does {name} give away?",
        "One packet contains {b} {things}. How many {things} do {a} packets contain?",
        "Each of {a} children brings {b} {things} to school. How many {things} do they bring in total?",
        "{name} fills {a} trays, putting {b} {things} on every tray. How many {things} does {name} use?",
    ],
    "/": [
        "{name} shares {a} {things} equally among {b} friends. How many {things} does each friend get?",
        "{name} puts {a} {things} into bags of {b}. How many bags does {name} fill?",
        "{a} {things} lie in {b} equal rows. How many {things} are in each row?",
        "{name} pays {a} dollars for {b} {things}. How many dollars does one cost?",
        "{name} has {a} {things} and uses {b} a day. How many days do the {things} last?",
        "{b} boxes hold {a} {things} in all, the same number in each. How many {things} are in one box?",
        "A teacher splits {a} {things} evenly between {b} groups. How many {things} does one group receive?",
        "A crate has room for {b} {things}. How many crates are needed for {a} {things}?",
        "{name} made {a} {things} in {b} hours at a steady pace. How many {things} is that per hour?",
    ],
}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
# The wordings, names, things and number of rows of each split.
_SPLITS = {
    "train": (slice(-3), "Ava Ben Chen Dara Eli Farah Gus Hana", "pencils marbles stickers cookies cards beads", 480),
    "test": (slice(-3, None), "Ines Jon Kofi Lena Milo Noor", "buttons candles ribbons badges spoons", 120),
}


def demo_rows(split: str) -> list[dict[str, str]]:
    """The same rows on every call. The splits share no wording, name or thing."""
    wordings, names, things, count = _SPLITS[split]
    random = Random(split)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        sign = "+-*/"[len(rows) % 4]
        a, b = (random.randint(2, 40), random.randint(2, 40)) if sign in "+-" else random.choices(range(2, 13), k=2)
        a = {"-": a + b, "/": a * b}.get(sign, a)
        name, other = random.sample(names.split(), 2)
        wording = random.choice(_WORDINGS[sign][wordings])
        question = wording.format(a=a, b=b, name=name, other=other, things=random.choice(things.split()))
        answer = _OPERATIONS[sign](a, b)
        rows[question] = {"question": question, "answer": str(answer), "rationale": f"{a} {sign} {b} = {answer}."}
    return list(rows.values())
