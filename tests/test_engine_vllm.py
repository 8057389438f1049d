"""The vLLM decoder, against a stand-in on loopback that says what each test gives it."""

import base64
import io
import json
import warnings
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from threading import Event

import pytest
import torch
from test_engine import PROMPTS, SLOT, drain, request, settings, tokens_of
from tiny import stock_model
from transformers import GenerationConfig

from softcot_hf.engine import Choices, Settings, Written, open_engine


class StandIn(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, kind):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.begin("application/json")
        self.wfile.write(json.dumps({"object": "list", "data": [{"id": "tiny"}]}).encode())

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.begin("text/event-stream" if body["stream"] else "application/json")
        choices = ({"index": i, "token_ids": ids, "finish_reason": end} for i, ids, end in self.server.says(body))
        if body["stream"]:
            for choice in choices:
                self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        else:
            self.wfile.write(json.dumps({"choices": list(choices)}).encode())


@pytest.fixture
def model():
    return stock_model("llama").base_model


@pytest.fixture
def server(serve, model):
    server = serve(StandIn)
    server.bodies, server.says = [], lambda body: [(0, [5, 1], "stop")]
    server.engine = open_engine(model, 4, "vllm", server.url, "tiny")
    return server


def test_the_finish_reason_says_whether_a_chain_was_cut_short(server, model):
    server.says = lambda body: [(1, [5, 6], "length"), (0, [7] * 8, "stop")]
    chains = [Written([7] * 8, truncated=False), Written([5, 6], truncated=True)]
    assert list(server.engine.decode([request(model, PROMPTS[0], seeds=[3, 4])])) == [(0, chains)]


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_request_that_the_server_gave_up_is_no_answer_and_the_others_are_kept(server, model, reason):
    server.says = lambda body: [(0, [5], reason if body["seed"] == 1 else "stop")]
    finished, requests = [], [request(model, PROMPTS[0], seeds=[seed]) for seed in range(3)]
    with pytest.raises(ConnectionError, match=f"finish_reason: {reason}"):
        finished.extend(index for index, _ in server.engine.decode(requests))
    assert sorted(finished) == [0, 2] and not server.engine.busy


def test_tokens_come_before_the_reply_is_over(server, model):
    received = Event()

    def says(body):
        yield 0, [5], None
        if received.wait(30):
            yield 0, [6, 1], "stop"

    server.says = says
    request_id = server.engine.add(request(model, PROMPTS[0]))
    assert [(event.token_ids, event.finished) for event in server.engine.step()] == [([5], False)]
    received.set()
    assert tokens_of(drain(server.engine), request_id) == [6, 1]


def test_a_broken_stream_or_bad_embeddings_fail_only_their_request(server, model):
    server.says = lambda body: [(0, [5], "stop" if body["seed"] else None)]
    good = request(model, PROMPTS[0], seeds=[1])
    for one in (replace(good, seeds=[0]), replace(good, embeds=lambda: 1 / 0), good):
        server.engine.add(one)
    errors = {event.request_id: type(event.error) for event in drain(server.engine) if event.finished}
    assert errors == {0: ConnectionError, 1: ZeroDivisionError, 2: type(None)}


def test_choices_go_as_structured_output(server, model):
    list(server.engine.decode([request(model, PROMPTS[0], choices=Choices(["yes", "no"], [[5], [6]]))]))
    assert server.bodies[0]["structured_outputs"] == {"choice": ["yes", "no"]}


def test_embeddings_go_without_the_scale_that_the_server_applies(server):
    model = stock_model("falcon_h1")
    list(open_engine(model, 1, "vllm", server.url, "tiny").decode([request(model, [5, 6])]))
    sent = torch.load(io.BytesIO(base64.b64decode(server.bodies[0]["prompt_embeds"])))
    torch.testing.assert_close(sent, model.get_input_embeddings().weight[5:7])


def test_a_default_penalty_is_turned_off_with_one_warning_and_one_asked_for_is_refused(server, model):
    default = Settings(GenerationConfig(repetition_penalty=1.1), SLOT)
    with pytest.warns(UserWarning, match="repetition_penalty=1.1"):
        assert (server.engine.fit(default).repetition_penalty, default.repetition_penalty) == (1, 1.1)
    with warnings.catch_warnings(action="error", category=UserWarning):
        list(server.engine.decode([request(model, PROMPTS[0], default)]))
    assert server.bodies[0]["repetition_penalty"] == 1
    for asked in ({"repetition_penalty": 1.1}, {"generation_config": GenerationConfig(repetition_penalty=1.1)}):
        with pytest.raises(ValueError, match="cannot apply repetition_penalty"):
            server.engine.fit(settings(**asked))
