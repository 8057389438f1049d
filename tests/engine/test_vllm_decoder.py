"""The vLLM decoder, against a stand-in on loopback that says what each test gives it."""

import base64
import io
import json
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from threading import Event

import peft
import pytest
import torch
from tiny import stock_model
from transformers import AutoModelForCausalLM, GenerationConfig

from engine.test_engine import ENDS, PROMPTS, SLOT, drain, request, settings, tokens_of
from softcot_hf import SoftCoTForCausalLM
from softcot_hf.engine import Settings, Written, open_engine, portable_defaults
from softcot_hf.engine.constraints import Choices, UnconstrainedReplyError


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
    server.says = lambda body: [(1, [5] * 8, "length"), (0, [7] * 8, "stop")]
    chains = [Written([7] * 8, truncated=False), Written([5] * 8, truncated=True)]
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


def test_a_malformed_reply_fails_only_its_request(server, model):
    server.says = lambda body: [(0, [5] if body["seed"] else 5, "stop")]
    for seed in (0, 1):
        server.engine.add(request(model, PROMPTS[0], seeds=[seed]))
    assert {event.request_id: bool(event.error) for event in drain(server.engine)} == {0: True, 1: False}


def test_choices_go_as_structured_output(server, model):
    list(server.engine.decode([request(model, PROMPTS[0], constraint=Choices(["yes", "no"], [[5], [6]]))]))
    assert server.bodies[0]["structured_outputs"] == {"choice": ["yes", "no"]}


def spelled(model, **options):
    def decode(ids):
        return "".join({5: "yes", 6: "no", 20: "y", 21: "es", 22: "Well"}[token] for token in ids)

    return request(model, PROMPTS[0], constraint=Choices(["yes", "no"], [[5], [6]], decode), **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens, reason", [([22, 1], "stop"), ([20, 1], "stop"), ([1], "stop"), ([5] * 5, "length")])
def test_a_reply_outside_the_choices_is_an_error_and_none_of_it_is_passed_on(server, model, stream, tokens, reason):
    server.says = lambda body: [(0, tokens, reason)]
    server.engine.add(spelled(model), stream)
    (event,) = drain(server.engine)
    assert isinstance(event.error, UnconstrainedReplyError) and "--reasoning-parser" in str(event.error)
    assert not event.token_ids and not server.bodies[0]["stream"]


@pytest.mark.parametrize("tokens, reason", [([6, 1], "stop"), ([20, 21, 1], "stop"), ([20], "length")])
def test_a_choice_may_be_spelled_with_other_tokens_or_cut_short_by_the_caller(server, model, tokens, reason):
    server.says = lambda body: [(0, tokens, reason)]
    found = list(server.engine.decode([spelled(model, steps=len(tokens))]))
    assert found == [(0, [Written(tokens, truncated=reason == "length")])]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_the_servers_own_limit_cut_is_an_error(server, model, stream):
    server.says = lambda body: [(0, [5, 6], "length")]
    server.engine.add(request(model, PROMPTS[0], steps=8), stream)
    assert "cut a reply at 2 of 8 tokens" in str(drain(server.engine)[-1].error)


def test_nothing_is_left_to_the_servers_defaults(server, model):
    list(server.engine.decode([request(model, PROMPTS[0], settings(do_sample=True, top_p=0.0))]))
    stated = {"temperature": 1, "top_p": 1, "top_k": 1, "min_p": 0, "ignore_eos": True, "stop_token_ids": ENDS}
    stated |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert stated.items() <= server.bodies[0].items()


def test_embeddings_go_without_the_scale_that_the_server_applies(server):
    model = stock_model("falcon_h1")
    list(open_engine(model, 1, "vllm", server.url, "tiny").decode([request(model, [5, 6])]))
    sent = torch.load(io.BytesIO(base64.b64decode(server.bodies[0]["prompt_embeds"])))
    torch.testing.assert_close(sent, model.get_input_embeddings().weight[5:7])


@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 1.1},
        {"typical_p": 0.5},
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [5]},
        {"min_new_tokens": 2},
        {"forced_eos_token_id": 0},
    ],
    ids=str,
)
def test_an_option_that_only_a_local_engine_applies_is_refused_wherever_it_is_set(server, option):
    stored, (name,) = GenerationConfig(do_sample=True, top_k=7, **option), option
    for one in (Settings(stored, SLOT), settings(do_sample=True, **option), settings(generation_config=stored)):
        with pytest.raises(ValueError, match=f"cannot apply {name}"):
            server.engine.check(one)
    server.engine.check(portable := Settings(portable_defaults(stored), SLOT))
    assert (portable.do_sample, portable.top_k, getattr(stored, name)) == (True, 7, option[name])


def test_options_that_change_no_token_are_not_refused(server, model):
    idle = {"min_p": 0.1, "num_beams": 1, "length_penalty": 1.0, "no_repeat_ngram_size": 0, "output_scores": True}
    found = list(server.engine.decode([request(model, PROMPTS[0], settings(**idle))]))
    assert found == [(0, [Written([5, 1], truncated=False)])]


def test_min_p_and_scores_are_asked_of_the_server_and_penalties_are_refused(server, model, monkeypatch):
    found = {"token_logprobs": [-2.0], "top_logprobs": [{"token_id:5": -2.0, "token_id:8": -0.5}]}
    choice = {"index": 0, "token_ids": [5], "finish_reason": "stop", "logprobs": found}
    monkeypatch.setattr(server.engine.decoders[0], "_choices", lambda body: server.bodies.append(body) or [choice])
    server.engine.add(request(model, PROMPTS[0], settings(do_sample=True, min_p=0.1), top_scores=1))
    assert [event.scores for event in drain(server.engine)] == [[(-2.0, [(8, -0.5)])]]
    assert (server.bodies[0]["min_p"], server.bodies[0]["logprobs"]) == (0.1, 1)
    with pytest.raises(ValueError, match="cannot apply presence_penalty"):
        server.engine.check(settings(presence_penalty=1))


def test_a_backbone_with_adapters_is_refused_before_any_request(server, tiny):
    backbone = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("llama")), peft.LoraConfig())
    with pytest.raises(ValueError, match="has adapters"):
        SoftCoTForCausalLM.from_models(backbone, tiny("qwen2")).solve(["Why?"], engine="vllm", base_url=server.url)
    assert not server.bodies
