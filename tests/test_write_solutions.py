"""The example that has a larger model write solutions, against a mock of an OpenAI endpoint."""

import json
import re
import runpy
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from conftest import ROOT

from softcot_hf import load_task


class Teacher(BaseHTTPRequestHandler):
    """It takes the next of the server's `replies` for the number in the question. None stands for a refusal."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((request, self.headers["Authorization"]))
        text = self.server.replies[int(re.search(r"\d+", request["messages"][-1]["content"])[0])].pop(0)
        choice = {"message": {"content": text}, "finish_reason": "length" if str(text).endswith("...") else "stop"}
        body = json.dumps({"choices": [choice]} if text else {"error": {"message": "No credit."}}).encode()
        self.send_response(200 if text else 402)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def write(serve, tmp_path, monkeypatch):
    """Run the script on three rows, and give the requests that it made."""
    rows = [{"system": "Be exact.", "question": f"Double {n}.", "answer": 2 * n} for n in (11, 12, 13)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    server = serve(Teacher)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    monkeypatch.delenv("API_KEY", raising=False)

    def run(replies, output="solved.jsonl"):
        server.replies, server.requests = replies, []
        flags = ["--data=rows.jsonl", f"--output={output}", f"--base-url={server.url}", "--model=big", "--attempts=2"]
        monkeypatch.setattr(sys, "argv", ["write_solutions", *flags])
        runpy.run_path(str(ROOT / "examples/write_solutions.py"), run_name="__main__")
        return server.requests

    return run


def test_only_right_and_finished_solutions_are_kept_in_a_file_that_training_reads(write, capsys):
    requests = write(
        {
            11: ["11 + 11 = 23\nThe answer is 23.", "<think>Hmm.</think>11 + 11 = 22\nThe answer is 22."],
            12: ["The answer is 24.", "12 + 12 = 24\nThe answer is 24..."],
            13: ["13 + 13 = 26"],
        }
    )
    rows = load_task("solved.jsonl", "train")
    assert [(row["answer"], row["rationale"]) for row in rows] == [("22", "11 + 11 = 22"), ("26", "13 + 13 = 26")]
    assert rows[0]["question"] == "Double 11." and "2 of 3 questions" in capsys.readouterr().out
    assert rows[0]["earlier_turns"] == requests[0][0]["messages"][:1] == [{"role": "system", "content": "Be exact."}]
    assert len(requests) == 5 and "22" not in str(requests[0]) and "private" not in str(requests)


def test_a_stopped_run_keeps_its_rows_and_asks_only_for_the_others(write, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        write({11: ["11 + 11 = 22"], 12: [None]})
    before = (tmp_path / "solved.jsonl").read_text()
    assert "No credit." in capsys.readouterr().err and before.count("\n") == 1
    assert len(write({12: ["12 + 12 = 24"], 13: ["13 + 13 = 26"]})) == 2
    assert (tmp_path / "solved.jsonl").read_text().startswith(before) and len(load_task("solved.jsonl")) == 3


@pytest.mark.parametrize("content", [None, "My notes.\n", '{"question": "Why?", "rationale": "So."}\n', '{"id": "1'])
def test_a_file_that_holds_anything_else_is_left_as_it_is(write, tmp_path, capsys, content):
    path = tmp_path / ("mine.jsonl" if content else "rows.jsonl")
    path.write_text(content := content or path.read_text())
    with pytest.raises(SystemExit, match="1"):
        write({}, path.name)
    assert f"Line 1 of {path.name}" in capsys.readouterr().err and path.read_text() == content
