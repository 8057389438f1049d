"""Split ASDiv.xml (Miao et al., 2020) into the files of the recipe study. Problems with one number as the answer stay.

train.jsonl      questions and answers
formulas.jsonl   the same rows, with ASDiv's formula as the rationale
small.jsonl      its validation rows and 128 others, for the recipes that sample
large-sites.jsonl its rows from the three web sites that have the most
small-sites.jsonl the others, which are a new source to validate on
test.jsonl       a seeded draw from the same web sites
other-site.jsonl every problem of one web site, which gives none to the other files
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from random import Random
from xml.etree import ElementTree

from softcot_hf.data.splits import fingerprint, hold_out_rows

OTHER_SITE = "mathplayground"
TEST_ROWS = 450
SMALL_ROWS = 128
LARGE_SITES = 3
NUMBER_AND_UNIT = re.compile(r"(-?\d+(?:\.\d+)?)(?: \([^()]*\))?")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("xml", type=Path)
parser.add_argument("output_dir", type=Path)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

rows: list[dict[str, str]] = []
other: list[dict[str, str]] = []
seen = set()
for problem in ElementTree.parse(args.xml).iter("Problem"):
    body, asked, answer, formula = (problem.findtext(t, "").strip() for t in ("Body", "Question", "Answer", "Formula"))
    question = f"{body} {asked}"
    if (number := NUMBER_AND_UNIT.fullmatch(answer)) and fingerprint(question) not in seen:
        seen.add(fingerprint(question))
        row = {"id": problem.attrib["ID"], "question": question, "answer": number[1], "rationale": formula}
        row["site"] = problem.attrib["Source"]
        (other if OTHER_SITE in row["site"] else rows).append(row)
Random(args.seed).shuffle(rows)

args.output_dir.mkdir(parents=True, exist_ok=True)
train = rows[TEST_ROWS:]
trained, held = hold_out_rows(train)
small = [train[i] for i in held + trained[:SMALL_ROWS]]
files = {"train": train, "formulas": train, "small": small, "test": rows[:TEST_ROWS], "other-site": other}
large = dict(Counter(row["site"] for row in train).most_common(LARGE_SITES))
files["large-sites"] = [row for row in train if row["site"] in large]
files["small-sites"] = [row for row in train if row["site"] not in large]
for name, part in files.items():
    fields = ("id", "question", "answer", "rationale")[: 4 if name == "formulas" else 3]
    lines = (json.dumps({field: row[field] for field in fields}) + "\n" for row in part)
    (args.output_dir / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    print(f"{name}.jsonl: {len(part)} rows")
