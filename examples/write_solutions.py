"""Have a larger model write worked solutions for rows that have answers alone, and keep those that end right.

python examples/write_solutions.py --data rows.csv --output solved.jsonl --base-url http://HOST:8000/v1 --model NAME
softcot train --backbone ibm-granite/granite-4.0-350m --data solved.jsonl --output-dir my-model

It needs `pip install openai`. Each question, but not its answer, is sent to the endpoint, with the key in API_KEY if
that is set. The output is only ever added to, and the same command asks again for the rows that it still lacks.
"""

import json
import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from filelock import FileLock
from openai import OpenAI, OpenAIError
from tqdm.auto import tqdm

from softcot_hf import DataSource
from softcot_hf.scoring.row_scorers import RowScorers
from softcot_hf.utils.thinking import after_thinking

STATEMENT = "The answer is"
REQUEST = f"Solve this in a few short steps of plain text, one to a line. End with the line: {STATEMENT} ..."
Row = dict[str, Any]


def asked(row: Row) -> str:
    return json.dumps([row.get("earlier_turns", []), row["question"]])


def solved_before(path: Path, rows: list[Row]) -> set[str]:
    """The questions in the output so far. A file that holds anything else is refused."""
    questions, solved = set(map(asked, rows)), set()
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else (), 1):
        try:
            row = json.loads(line)
            is_ours = line.endswith(b"\n") and row["rationale"] and asked(row) in questions
        except (ValueError, LookupError, TypeError):
            is_ours = False
        if not is_ours:
            raise ValueError(f"Line {number} of {path} is no solved row of this data. Remove it, or change --output.")
        solved.add(asked(row))
    return solved


def write_solution(client: OpenAI, model: str, row: Row, scorers: RowScorers) -> str | None:
    """The steps of one reply, if it has any and its answer is right."""
    question = "\n\n".join(filter(None, [row["question"], scorers.instruction(row), REQUEST]))
    chat: list[Any] = [*row.get("earlier_turns", []), {"role": "user", "content": question}]
    choice = client.chat.completions.create(model=model, messages=chat).choices[0]
    reply = after_thinking(choice.message.content or "") or ""
    if choice.finish_reason == "length" or scorers(row).mark([reply], row)[0].score != 1:
        return None
    steps, _, last_line = reply.strip().rpartition("\n")
    return (steps if STATEMENT in last_line else reply).strip() or None  # training states the answer itself


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="A task, or a file of questions and answers.")
    parser.add_argument("--output", type=Path, required=True, help="A .jsonl file for the solved rows.")
    parser.add_argument("--base-url", required=True, help="An endpoint with OpenAI's API.")
    parser.add_argument("--model", required=True, help="The larger model's name there.")
    parser.add_argument("--attempts", type=int, default=3, help="The most replies to ask for, for each row.")
    flags = parser.parse_args()
    if flags.output.suffix != ".jsonl" or not flags.base_url or flags.attempts < 1:
        parser.error("Give an --output that ends in .jsonl, a --base-url, and at least 1 of --attempts.")

    # Without a key of its own, the client would send your OpenAI key to this endpoint.
    client = OpenAI(base_url=flags.base_url, api_key=os.environ.get("API_KEY") or "none")
    try:
        rows = DataSource(flags.data).rows("train")
        with FileLock(f"{flags.output}.lock", blocking=False):
            solved, scorers = solved_before(flags.output, rows), RowScorers(rows)
            for row in tqdm(rows, unit="row"):
                replies = (write_solution(client, flags.model, row, scorers) for _ in range(flags.attempts))
                if asked(row) not in solved and (steps := next(filter(None, replies), None)):
                    row.pop("completion", None)  # which would be trained on in place of the solution
                    with flags.output.open("a") as file:
                        file.write(json.dumps(row | {"rationale": steps}) + "\n")
                    solved.add(asked(row))
    except (OpenAIError, OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    if not solved:
        parser.exit(1, f"{parser.prog}: error: no reply had both steps and the right answer. Try another --model.\n")
    print(f"{flags.output} holds solutions for {len(solved)} of {len(set(map(asked, rows)))} questions.")


if __name__ == "__main__":
    main()
