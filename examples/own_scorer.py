"""Write SQL, scored by a function of your own: a query is right if it gives the same rows as the gold one.

python examples/own_scorer.py --output-dir queries
"""

import sqlite3
from contextlib import closing
from typing import Any

from common import train_and_test

TABLE = "CREATE TABLE parts (name TEXT, price INTEGER)"
QUERIES = {
    "Which parts cost more than {}?": "SELECT name FROM parts WHERE price > {};",
    "Which parts cost less than {}?": "SELECT name FROM parts WHERE price < {};",
    "How many parts cost at least {}?": "SELECT COUNT(*) FROM parts WHERE price >= {};",
}


def run(query: str) -> list[Any] | None:
    """A model wrote the query, so it runs on a throwaway database, may only read, and may not run for long."""
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(TABLE)
        database.executemany("INSERT INTO parts VALUES (?, ?)", [(f"part {price}", price) for price in range(60)])
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: 1, 100_000)
        try:
            return sorted(database.execute(query), key=repr)
        except (sqlite3.Error, ValueError):
            return None


def same_rows(completions: list[str], completion: list[str], **other_columns: Any) -> list[float]:
    """trl's reward signature: the replies, and a list for each of the data's columns."""
    queries = (reply.rpartition("```sql")[2].partition("```")[0] for reply in completions)
    return [float(run(query) == run(gold)) for query, gold in zip(queries, completion, strict=True)]


def questions(prices: range) -> list[dict[str, str]]:
    return [
        {"prompt": f"{TABLE}\nAnswer with one SQL query. {question.format(price)}", "completion": query.format(price)}
        for price in prices
        for question, query in QUERIES.items()
    ]


if __name__ == "__main__":  # so that --scorer examples/own_scorer.py:same_rows works too
    train_and_test(__doc__, questions(range(5, 35)), questions(range(40, 49)), scorer=same_rows, max_new_tokens=64)
