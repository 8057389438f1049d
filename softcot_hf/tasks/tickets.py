"""Generated messages to a shop, each with its queue and any order number as JSON, for the demo."""

import json
from random import Random

# In each list, the last three wordings are kept for the test split.
_WORDINGS = {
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
    f"{', '.join(_WORDINGS)}. The order is the message's order number, or null if it has none."
)
# The wordings, things, frames and number of rows of each split.
_SPLITS = {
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
    wordings, things, frames, count = _SPLITS[split]
    random, queues = Random(split), list(_WORDINGS)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        queue, frame = queues[len(rows) % len(queues)], random.choice(frames)
        order = f"{random.choice('ABKMRT')}{random.randint(100, 9999)}" if "{order}" in frame else None
        wording = random.choice(_WORDINGS[queue][wordings]).format(thing=random.choice(things.split()))
        question = frame.format(wording, order=order)
        rows[question] = {"question": question, "answer": json.dumps({"queue": queue, "order": order})}
    return list(rows.values())
