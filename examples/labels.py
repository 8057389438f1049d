"""Route tickets to one of a few queues. The labels are found in the data, and stored with the model.

python examples/labels.py --output-dir routing
"""

from common import train_and_test

WORDINGS = {
    "late_delivery": ["My {} has still not arrived.", "Where is the {} I ordered?", "The {} was due last week."],
    "damaged_item": ["The {} came in pieces.", "My new {} has a crack in it.", "There is a dent in the {}."],
    "refund": ["I want my money back for the {}.", "Please repay me for the {}.", "Can you refund the {}?"],
}


def tickets(things: str) -> list[dict[str, str]]:
    pairs = [(label, wording) for label, wordings in WORDINGS.items() for wording in wordings]
    return [{"text": wording.format(thing), "label": label} for thing in things.split() for label, wording in pairs]


train_rows, test_rows = tickets("lamp kettle chair clock vase radio desk fan oven rug"), tickets("mirror stool heater")
model = train_and_test(__doc__, train_rows, test_rows, max_new_tokens=16, constrain_labels=True)
print(model.config.labels, model.solve(["The teapot leaks."], constrain_labels=True)[0].answer)
