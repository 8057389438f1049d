"""Generated rows for the demo and for tests: word problems, and messages to a shop."""

import json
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


# In each list, the last three wordings are kept for the test split.
_TICKET_WORDINGS = {
    "delivery": [
        "my {thing} has still not arrived.",
        "where is the {thing} that I ordered?",
        "the tracking page for the {thing} has not changed in a week.",
        "the courier was due on Monday with my {thing} and never came.",
        "when will you ship the {thing}?",
        "I am still waiting for the parcel with the {thing}.",
        "how long until the {thing} is delivered?",
        "the {thing} should have been here days ago.",
        "can you tell me where the package with my {thing} has got to?",
        "no sign of the {thing} yet, has it been sent?",
    ],
    "damage": [
        "the {thing} came in pieces.",
        "my new {thing} has a crack in it.",
        "there is a dent in the {thing}.",
        "the box was crushed and the {thing} is broken.",
        "the {thing} is scratched all over.",
        "the {thing} stopped working on the first day.",
        "you sent me a faulty {thing}.",
        "one corner of the {thing} is chipped.",
        "I unpacked the {thing} and found it smashed.",
        "the {thing} is bent and does not work.",
    ],
    "refund": [
        "I want my money back for the {thing}.",
        "please repay me for the {thing}.",
        "can you refund the {thing}?",
        "I returned the {thing} and have not been reimbursed.",
        "I do not like the {thing}, how do I return it?",
        "I would like to send the {thing} back.",
        "am I entitled to a refund on the {thing}?",
        "take the {thing} back and give me what I paid.",
        "the {thing} is not for me, so I am asking for my money back.",
        "how do I get refunded for a {thing} that I no longer need?",
    ],
    "billing": [
        "you charged me twice for the {thing}.",
        "the invoice for the {thing} shows the wrong amount.",
        "my card was declined when I paid for the {thing}.",
        "I need a receipt for the {thing}.",
        "why is there an extra fee on the {thing}?",
        "the discount was not taken off the price of the {thing}.",
        "I was billed too much for the {thing}.",
        "my bank statement has two payments for one {thing}.",
        "the tax on the bill for the {thing} looks too high.",
        "could you email me an invoice for the {thing}?",
    ],
    "cancel": [
        "please cancel the {thing}.",
        "I ordered the {thing} by mistake, can you stop it?",
        "do not send the {thing}, I have changed my mind.",
        "is it too late to call off the {thing}?",
        "remove the {thing} from my order.",
        "I wish to withdraw my order for the {thing}.",
        "stop the {thing} before it goes out.",
        "I changed my mind about the {thing}, so please drop it.",
        "how can I cancel the {thing} that I bought an hour ago?",
        "scrap my purchase of the {thing}, it was an accident.",
    ],
    "address": [
        "I have moved, so send the {thing} to my new flat.",
        "I typed the wrong street for the {thing}.",
        "can the {thing} go to my office instead?",
        "please change the address for the {thing}.",
        "the postcode for the {thing} is wrong.",
        "redirect the {thing} to my neighbour's house.",
        "I forgot my apartment number when I ordered the {thing}.",
        "we are living somewhere else now, so the {thing} must go there.",
        "update the destination of the {thing} to my parents' home.",
        "the house number that I gave for the {thing} has a typo.",
    ],
}
SYSTEM_PROMPT = (
    'Reply to each message with one JSON object, with the keys "queue" and "order". The queue is one of '
    f"{', '.join(_TICKET_WORDINGS)}. The order is the message's order number, or null if it has none."
)
# The wordings, things, frames and number of rows of each split.
_TICKET_SPLITS = {
    "train": (
        slice(-3),
        "lamp kettle chair clock vase radio desk fan oven rug sofa camera",
        ["Order {order}: {}", "{} The order is {order}.", "Hello, {} Ref {order}", "About {order}, {}", "Hi, {}", "{}"],
        480,
    ),
    "test": (
        slice(-3, None),
        "mirror stool heater printer blender bicycle",
        ["Regarding order {order} - {}", "{} My order number is {order}, thanks.", "Good morning, {}"],
        120,
    ),
}


def ticket_rows(split: str) -> list[dict[str, str]]:
    """The same rows on every call. The splits share no wording or thing."""
    wordings, things, frames, count = _TICKET_SPLITS[split]
    random, queues = Random(split), list(_TICKET_WORDINGS)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        queue, frame = queues[len(rows) % len(queues)], random.choice(frames)
        order = f"{random.choice('ABKMRT')}{random.randint(100, 9999)}" if "{order}" in frame else None
        wording = random.choice(_TICKET_WORDINGS[queue][wordings]).format(thing=random.choice(things.split()))
        question = frame.format(wording, order=order)
        rows[question] = {"question": question, "answer": json.dumps({"queue": queue, "order": order})}
    return list(rows.values())
