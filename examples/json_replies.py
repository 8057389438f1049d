"""Turn a message into one JSON object. Replies are compared as values, with field-level F1 beside exact match.

python examples/json_replies.py --output-dir bookings
"""

from itertools import product
from typing import Any

from common import train_and_test


def bookings(names: str) -> list[dict[str, Any]]:
    return [
        {
            "question": f"This is {name}. I would like a table for {guests} on {day}.",
            "answer": {"name": name, "guests": guests, "day": day},
        }
        for name, guests, day in product(names.split(), (2, 3, 6), ("Monday", "Friday", "Sunday"))
    ]


train_rows, test_rows = bookings("Ava Ben Chen Dara Eli Farah Gus Hana Ines Jon"), bookings("Kofi Lena Milo")
model = train_and_test(__doc__, train_rows, test_rows, max_new_tokens=40)
print(model.solve(["This is Noor. I would like a table for 4 on Tuesday."], max_new_tokens=40)[0].chains[0].text)
