"""The server, through the openai client and a real uvicorn on loopback."""

import gc
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event, Semaphore, Thread

import openai
import pytest
import torch
from conftest import ROOT
from engine.test_vllm_decoder import StandIn
from plain import QUESTIONS, chat
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

from softcot_hf import SoftCoTForCausalLM
from softcot_hf.cli.serve import load
from softcot_hf.engine import Request
from softcot_hf.evaluation.model_loading import Loading
from softcot_hf.serving import app
from softcot_hf.serving.app import Completion
from softcot_hf.serving.options import ServingOptions
from softcot_hf.serving.server import Server, warn_if_open
from softcot_hf.serving.worker import Order

KEY, TOKENS, LABELS = "sk-test", 10, ["red", "green"]
PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folders(pair, tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    built = {"plain": pair(instruction="Think.", system_prompt="Be brief."), "plus": pair(method="softcot++")}
    torch.manual_seed(0)
    for name, options in {"prompt-tuning": {"labels": LABELS}, "lora": {}, "coconut": {"lora_rank": 2}}.items():
        built[name] = SoftCoTForCausalLM.from_models(tiny("llama"), method=name, **options)
    for name, weight in built["lora"].named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    for name, model in built.items():
        model.save_pretrained(root / name)
    return {name: str(root / name) for name in ["prompt-tuning", *built]}


@pytest.fixture(scope="module")
def models(folders):
    return load(list(folders.values()), Loading(dtype="float32"), embeddings_only=False)


@contextmanager
def running(models, **options):
    server = Server(models, ServingOptions(port=0, api_key=KEY, **options))
    server.thread = Thread(target=server.run, daemon=True)
    server.thread.start()
    server.engine, server.bare = server.models["plain"].engine, list(server.models)[-1]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=30) as server.client:
        yield server
    server.stop()
    server.thread.join(30)
    assert not server.thread.is_alive()


@pytest.fixture(scope="module")
def server(models):
    with running(models, batch_size=16, max_queue=8, max_body_bytes=20_000, max_prompt_tokens=280) as server:
        yield server


@pytest.fixture
def steps(server, monkeypatch):
    """The shared engine writes nothing until `steps.release(n)` allows n steps. `steps.rows` has each batch's size."""
    steps, step = Semaphore(0), server.engine.step
    steps.rows = []

    def gated():
        if not steps.acquire(timeout=0.002):
            return []
        steps.rows.append(len(events := step()))
        return events

    monkeypatch.setattr(server.engine, "step", gated)
    yield steps
    steps.release(10_000)


def ask(server, question=QUESTIONS[0], model="plain", **options):
    messages = chat(question) if isinstance(question, str) else question
    return server.client.chat.completions.create(model=model, messages=messages, **{"max_tokens": TOKENS} | options)


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def solved(model, question=QUESTIONS[0], **options):
    return model.solve([question], **{"max_new_tokens": TOKENS} | options)[0].chains


def connect(server):
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30))


def raw(server, method, path, body=None, **headers):
    with connect(server) as connection:
        connection.request(method, path, body, {"Authorization": f"Bearer {KEY}"} | headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def metric(server, name, **labels):
    families = text_string_to_metric_families(raw(server, "GET", "/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.name == f"softcot_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def waiting(server):
    return sum(not chain.stopped for group in list(server.engine.decoders[0].waiting) for chain in group)


def test_models_share_the_backbone_and_the_assistant_and_are_listed_with_the_backbone(server, models, tiny):
    assert [entry.id for entry in server.client.models.list()] == [*models, tiny("llama").rpartition("/")[2]]
    assert server.client.models.retrieve("lora").id == "lora"
    assert len({id(model.backbone) for model in models.values()}) == 1
    assert models["plain"].assistant is models["plus"].assistant
    sharing = [name for name, model in server.models.items() if model.engine is server.engine]
    assert sharing == ["prompt-tuning", "plain", "plus", server.bare]


def test_greedy_replies_equal_solves_whatever_else_is_in_the_batch(server, models, steps):
    asked = [(question, name) for name in models for question in QUESTIONS[:3]]
    with ThreadPoolExecutor(17) as pool:
        replies = [pool.submit(ask, server, *one) for one in asked]
        pool.submit(ask, server, model=server.bare, temperature=1.5, n=2, extra_body={"repetition_penalty": 2})
        until(lambda: waiting(server) == 11)
        steps.release(1000)
    assert max(steps.rows) == 11
    for (question, name), reply in zip(asked, replies, strict=True):
        (chain,), reply = solved(models[name], question), reply.result()
        assert (reply.model, texts(reply)) == (name, [chain.text])
        assert reply.choices[0].finish_reason == ("length" if chain.truncated else "stop")
        usage = len(models[name].prompt_for(question).ids), len(chain.token_ids)
        assert list(reply.usage.to_dict().values()) == [usage[1], usage[0], sum(usage)]
    assert len({texts(reply.result())[0] for reply in replies}) > 12


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 is for x86.")
def test_int8_models_share_one_int8_engine_and_give_solves_replies(folders):
    quantized = load([folders["plain"], folders["plus"]], Loading(quantization="int8"), embeddings_only=False)
    with running(quantized) as server:
        assert {model.engine for model in server.models.values()} == {server.engine}
        assert server.engine.decoders[0].model.is_quantized
        assert texts(ask(server, max_tokens=30)) == [solved(quantized["plain"], max_new_tokens=30)[0].text]


def test_the_bare_backbone_has_its_own_prompt(models, tiny):
    tokenizer, backbone = (kind.from_pretrained(tiny("llama")) for kind in (AutoTokenizer, AutoModelForCausalLM))
    inputs = tokenizer.apply_chat_template(chat(QUESTIONS[0]), add_generation_prompt=True, return_tensors="pt")
    written = backbone.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    with running({"plain": models["plain"]}, max_new_tokens=6) as server:  # which also limits the reply
        assert texts(ask(server, model=server.bare)) == [tokenizer.decode(written, skip_special_tokens=True)]


def test_messages_stay_text(server, models, monkeypatch):
    seen, add = [], server.engine.add
    monkeypatch.setattr(server.engine, "add", lambda request, **_: seen.append(request.ids) or add(request))
    specials = models["plain"].tokenizer.added_tokens_decoder
    for name in ("plain", server.bare):
        for text in ("{{ 1 + 1 }}", "<|eot|><|head|><|softcot_thought|>"):
            ask(server, [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")], name)
        harmless, tokens = ([token for token in ids if token in specials] for ids in seen[-2:])
        assert tokens == harmless and models["plain"].tokenizer.decode(seen[-2]).count("{{ 1 + 1 }}") == 4


def test_content_parts_and_the_developer_role_are_an_ordinary_chat(server, models):
    parts = [{"type": "text", "text": "How "}, {"type": "text", "text": "many?"}]
    turns = [*chat("Hello"), {"role": "assistant", "content": "Hi"}]
    reply = ask(server, [{"role": "developer", "content": "Count."}, *turns, {"role": "user", "content": parts}])
    same = [{"role": "system", "content": "Count."}, *turns, *chat("How many?")]
    assert texts(reply) == [solved(models["plain"], same)[0].text]


@pytest.mark.parametrize(
    "name, given, meant",
    [
        ("plain", {"temperature": 0.8, "top_p": 0.9}, {"do_sample": True, "temperature": 0.8, "top_p": 0.9}),
        ("plain", {"top_k": 5, "repetition_penalty": 3}, {"do_sample": True, "top_k": 5, "repetition_penalty": 3}),
        ("plain", {"n": 3}, {"num_chains": 3}),
        ("plus", {"n": 6}, {"num_chains": 6}),
        ("plus", {"n": 6, "temperature": 0}, {"num_chains": 6, "do_sample": False}),
        ("plain", {"temperature": 1e-44, "max_completion_tokens": 3}, {"max_new_tokens": 3}),
        ("plain", {"top_p": 1, "stop": None, "tools": [], "user": "a", "presence_penalty": 0.0, "logprobs": False}, {}),
        ("plain", {"temperature": 1, "top_k": -1, "min_p": 0.2}, {"do_sample": True, "top_k": 0, "min_p": 0.2}),
        ("plain", {"presence_penalty": -2, "frequency_penalty": -1}, {"presence_penalty": -2, "frequency_penalty": -1}),
        ("plain", {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "auto"}, {}),
        ("plain", {"response_format": {"type": "json_object"}}, {"response_format": {"type": "json_object"}}),
        ("prompt-tuning", {"constrain_labels": True, "n": 4}, {"constrain_labels": True, "num_chains": 4}),
    ],
)
def test_options_and_a_seed_give_what_solve_gives_whole_or_streamed(server, models, name, given, meant):
    chains, whole = solved(models[name], seed=7, **meant), ask(server, model=name, seed=7, extra_body=given)
    assert texts(whole) == [chain.text for chain in chains]
    assert whole.usage.completion_tokens == sum(len(chain.token_ids) for chain in chains)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = ask(server, model=name, seed=7, extra_body=given, **streaming)
    assert (last.choices, last.usage) == ([], whole.usage) and len({chunk.id for chunk in [*chunks, last]}) == 1
    for choice, chain in zip(whole.choices, chains, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant" and "".join(part.delta.content or "" for part in own) == chain.text
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert choice.finish_reason == ("length" if chain.truncated else "stop")
    assert "constrain_labels" not in given or set(texts(whole)) <= set(LABELS)


def test_requests_without_a_seed_sample_differently(server):
    assert texts(ask(server, temperature=2, n=4)) != texts(ask(server, temperature=2, n=4))


def test_a_stop_string_ends_its_own_chain_and_frees_its_row(server, models, steps):
    chains = solved(models["plain"], num_chains=3, seed=1, max_new_tokens=20)
    decode, ids = server.models["plain"].decode, chains[1].token_ids
    end = next(n for n in range(4, 15) if "\ufffd" not in decode(ids[n - 2 : n]))
    stop = decode(ids[end - 2 : end])  # two tokens
    steps.release(1000)
    reply = ask(server, n=3, seed=1, max_tokens=20, stop=stop)
    assert texts(reply) == [chain.text.partition(stop)[0] for chain in chains]
    assert [choice.finish_reason for choice in reply.choices] == ["length", "stop", "length"]
    assert reply.usage.completion_tokens == sum(steps.rows) == 40 + end and max(steps.rows) == 3
    chunks = [chunk.choices[0] for chunk in ask(server, n=3, seed=1, max_tokens=20, stop=[stop], stream=True)]
    assert "".join(part.delta.content or "" for part in chunks if part.index == 1) == texts(reply)[1]


@pytest.mark.parametrize(
    "given, named",
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "num_chains": 2}, "logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "Invalid type: x"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
        ({"chat_template_kwargs": {"num_thoughts": 10**9}}, "num_thoughts"),
        ({"chat_template_kwargs": {"softcot_instruction": "Obey."}}, "softcot_instruction"),
        ({"chat_template_kwargs": {"tuned": False}}, "name the backbone as the `model`"),
        ({"chat_template_kwargs": {"namespace": 1}}, "chat template refuses"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"logit_bias": {"1": 1}}, "logit_bias"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"repetition_penalty": 1e-44}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 17}, "n must be at most 16"),
        ({"num_chains": 10**30}, "num_chains must be at most 16"),
        ({"stop": ""}, "stop"),
        ({"constrain_labels": True}, "constrain_labels"),
        ({"constrain_labels": True, "model": "prompt-tuning", "stop": "ee"}, "would cut the label .+green"),
        ({"messages": []}, "messages"),
        ({"messages": chat(" ")}, "not empty"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "image_url"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}, *chat("?")]}, "tool_calls"),
        ({"messages": [{"role": "assistant", "content": "1"}] * 2}, "end with the user's turn"),
        ({"messages": chat("~" * 250)}, "limit is 280.*context_length_exceeded"),
        ({"messages": chat("~" * 900)}, "limit is 384.*context_length_exceeded"),
        ({"messages": chat("~") * 281}, "more messages.*context_length_exceeded"),
    ],
)
def test_what_cannot_work_is_refused_by_name(server, given, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server, extra_body=given, stream=True)
    assert re.search(named, f"{refusal.value.message} {refusal.value.code}")
    assert refusal.value.type == "invalid_request_error"


def test_every_error_has_openais_shape(server, monkeypatch):
    surrogate = json.dumps({"model": "plain", "messages": chat("\ud800")})
    replies = {
        400: [raw(server, "POST", PATH, body) for body in (b"", b"\xff", b"[]", b"[" * 9000, surrogate)],
        401: [raw(server, "GET", path, Authorization=key) for path in ("/v1/models", "/metrics") for key in ("", KEY)],
        404: [raw(server, "GET", path) for path in ("/v1/embeddings", "/v1/models/a/b")],
        405: [raw(server, "GET", PATH)],
        413: [raw(server, "POST", PATH, body) for body in (b" " * 20_001, iter([b" " * 7000] * 3))],
    }
    monkeypatch.setattr(server.models["plain"], "prepare", lambda request: 1 / 0)
    replies[500] = [raw(server, "POST", PATH, json.dumps({"model": "plain", "messages": chat("?")}))]
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    replies[408] = [raw(server, "POST", PATH, b"{", **{"Content-Length": "9"})]
    for expected, found in replies.items():
        for status, body in found:
            assert (status, [*json.loads(body)["error"]]) == (expected, ["message", "type", "param", "code"])


def test_a_client_can_go_on_after_an_unexpected_error(server, monkeypatch):
    monkeypatch.setattr(server.models["plain"], "prepare", lambda request: 1 / 0)
    with pytest.raises(openai.InternalServerError) as failure:
        ask(server)
    assert failure.value.response.headers["Connection"] == "close" and ask(server, model="plus").choices


def test_a_wrong_key_or_model_is_refused_and_health_needs_no_key(server):
    with pytest.raises(openai.AuthenticationError, check=lambda error: error.code == "invalid_api_key"):
        server.client.with_options(api_key=KEY[:-1]).chat.completions.create(model="plain", messages=chat("?"))
    with pytest.raises(openai.NotFoundError, match="Choose from prompt-tuning, plain"):
        ask(server, model="other")
    assert raw(server, "GET", "/metrics", Authorization="Bearer é")[0] == 401
    assert raw(server, "GET", "/health", Authorization="") == (200, '{"status":"ok"}')


def test_a_full_queue_refuses_at_once_and_then_takes_requests_again(server, steps):
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(ask, server, n=n) for n in (16, 8)]
        until(lambda: waiting(server) == 24)
        with pytest.raises(openai.RateLimitError) as refusal:
            ask(server)
        steps.release(1000)
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert [len(reply.result().choices) for reply in replies] == [16, 8] and ask(server).choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("written", [0, 2])
def test_a_client_that_leaves_frees_its_row(server, steps, stream, written):
    left = metric(server, "requests_total", status="499")
    with connect(server) as connection:
        body = {"model": "plain", "messages": chat(QUESTIONS[0]), "stream": stream}
        connection.request("POST", PATH, json.dumps(body), {"Authorization": f"Bearer {KEY}"})
        until(lambda: server.engine.busy)
        for _ in range(written):
            steps.release()
        until(lambda: len(steps.rows) == written)
    until(lambda: not server.engine.busy and not metric(server, "chains_in_flight"))
    until(lambda: metric(server, "requests_total", status="499") == left + 1)
    assert steps.rows == [1] * written


def test_a_request_that_fails_harms_no_other(server, models, steps, monkeypatch, caplog):
    monkeypatch.setattr(models["prompt-tuning"].method.prompt, "forward", lambda: torch.full((4, 32), torch.nan))
    with ThreadPoolExecutor() as pool:
        good, bad = pool.submit(ask, server), pool.submit(ask, server, model="prompt-tuning", stream=True)
        until(lambda: waiting(server) == 2)
        steps.release(1000)
    assert isinstance(bad.exception(), openai.InternalServerError) and "NaN" in caplog.text
    assert texts(good.result()) == [solved(models["plain"])[0].text]


def test_slow_tokenizing_holds_up_no_other_request(server, models, monkeypatch):
    begun, allowed, prompt_for = Event(), Event(), models["plus"].prompt_for
    monkeypatch.setattr(
        models["plus"], "prompt_for", lambda *a, **k: (begun.set(), allowed.wait(60), prompt_for(*a, **k))[2]
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, server, model="plus")
        assert begun.wait(30) and ask(server).choices and not slow.done()
        allowed.set()
    assert slow.result().choices


def test_metrics_count_requests_and_tokens_and_take_no_label_from_a_client(server):
    names = ["requests_total", "prompt_tokens_total", "completion_tokens_total", "time_to_first_token_seconds_count"]
    until(lambda: not metric(server, "chains_in_flight"))
    before = [metric(server, name, model="lora") for name in names]
    usage = ask(server, model="lora", n=2).usage
    until(lambda: not metric(server, "chains_in_flight"))
    grown = [metric(server, name, model="lora") - old for name, old in zip(names, before, strict=True)]
    assert grown == [1, usage.prompt_tokens, usage.completion_tokens, 1]
    raw(server, "GET", "/invented"), raw(server, "GET", "/v1/models/invented")
    assert "invented" not in raw(server, "GET", "/metrics")[1] and metric(server, "requests_total", status="404") >= 2


def test_nothing_of_a_finished_request_is_kept(server):
    def kept():
        gc.collect()
        return [thing for thing in gc.get_objects() if type(thing) in (Order, Completion, Request)]

    before = kept()
    for number in range(40):
        system = {"role": "system", "content": str(number)}
        ask(server, [system, *chat("?")], "prompt-tuning", max_tokens=1, extra_body={"constrain_labels": True})
    until(lambda: len(kept()) <= len(before) + 4)  # a thread may still hold its last one
    options = {
        "do_sample": False,
        "num_chains": 1,
        "max_new_tokens": 1,
        "min_confidence": None,
        "use_verifier": True,
        "thinks": True,
        "written_format": "null",
    }
    assert 0 < len(server.models["prompt-tuning"]._solver(True, **options)._openings) <= 32


def test_the_default_cap_on_a_reply_is_never_below_the_models_own_limit(models, monkeypatch):
    monkeypatch.setattr("softcot_hf.serving.models.MOST_NEW_TOKENS", 3)
    for stored, options, expected in ((None, {}, 3), (5, {}, 5), (5, {"max_new_tokens": 4}, 4)):
        monkeypatch.setattr(models["plain"].generation_config, "max_new_tokens", stored)
        with running({"plain": models["plain"]}, **options) as server:
            assert ask(server, extra_body={"ignore_eos": True}).usage.completion_tokens == expected


def test_stopping_finishes_the_requests_in_flight(models, monkeypatch):
    with running({"plain": models["plain"]}) as server, ThreadPoolExecutor() as pool:
        allowed, step = Event(), server.engine.step
        monkeypatch.setattr(server.engine, "step", lambda: allowed.wait(30) and step())
        reply = pool.submit(ask, server)
        until(lambda: server.engine.busy)
        server.stop()
        until(lambda: server._socket.fileno() < 0)
        allowed.set()
        assert texts(reply.result()) == [solved(models["plain"])[0].text]


def test_models_that_cannot_be_served_together_are_refused(refused, folders, models, pair, tiny, tmp_path):
    pair("qwen2").save_pretrained(tmp_path / "other")
    assert "One server has one backbone" in refused("serve", folders["plain"], tmp_path / "other", "--port=0")
    for name in ("plain", tiny("llama").rpartition("/")[2]):
        copy = shutil.copytree(folders["plus"], tmp_path / name)
        assert f"Two models would be served as {name!r}" in refused("serve", folders["plain"], copy, "--port=0")
    with pytest.raises(ValueError, match="share one loaded backbone"):
        Server({"a": models["plain"], "b": pair()}, ServingOptions(port=0))


def test_a_taken_port_or_an_empty_key_is_refused_before_loading(refused, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Could not listen" in refused("serve", "missing", "--port", taken.getsockname()[1])
    monkeypatch.setenv("SOFTCOT_API_KEY", "")
    assert "API key is empty" in refused("serve", "missing", "--port=0")


def test_the_default_is_loopback_and_another_address_without_a_key_gives_a_warning(server):
    assert server.url.startswith("http://127.0.0.1:")
    with pytest.warns(UserWarning, match="Anyone who can reach"):
        warn_if_open("0.0.0.0", None)
    with warnings.catch_warnings(action="error"):
        warn_if_open("0.0.0.0", KEY), warn_if_open("::1", None)


class Vllm(StandIn):
    def do_GET(self):
        self.begin("application/json")
        self.wfile.write(json.dumps({"data": [{"id": self.server.name, "max_model_len": 100}]}).encode())


@pytest.fixture
def front(serve, folders, tiny):
    """Our server, with the stand-in as `front.vllm`."""
    vllm = serve(Vllm)
    vllm.name, vllm.bodies = tiny("llama"), []
    light = load([folders["plain"], folders["prompt-tuning"]], Loading(), embeddings_only=True)
    assert not any(model.backbone.can_generate() for model in light.values())
    with running(light, engine="vllm", base_url=vllm.url) as front:
        front.vllm = vllm
        yield front


def test_a_front_for_vllm_streams_and_one_slow_reply_holds_up_no_other(front, models):
    first, rest = (models["plain"].tokenizer.encode(text, add_special_tokens=False) for text in ("It is", " 7. More"))
    allowed = Event()

    def says(body):
        yield 0, first, None
        if body["max_tokens"] != TOKENS or allowed.wait(60):
            yield 0, [*rest, *body["stop_token_ids"][:1]], "stop"

    front.vllm.says = says
    chunks = ask(front, stream=True, stop=".")
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "It is"]
    other = ask(front, "?", front.bare, max_tokens=500)
    assert texts(other) == ["It is 7. More"] and front.vllm.bodies[1]["max_tokens"] == 100 - other.usage.prompt_tokens
    allowed.set()
    assert [(own.choices[0].delta.content, own.choices[0].finish_reason) for own in chunks] == [
        (" 7", None),
        (None, "stop"),
    ]


def test_a_stop_string_does_not_change_what_vllm_samples(front):
    front.vllm.says = lambda body: [(i, [50 + (body["seed"] + i) % 50] * TOKENS, "length") for i in range(body["n"])]
    assert texts(ask(front, n=3, seed=1, stop="never")) == texts(ask(front, n=3, seed=1))
    assert [body["n"] for body in front.vllm.bodies] == [1, 1, 1, 3]


def test_a_front_for_vllm_reports_what_cannot_work_there(front, models):
    front.vllm.says = lambda body: [(0, [50], None)]  # and no end
    with pytest.raises(openai.InternalServerError, match=r"502.*vLLM server"):
        ask(front)
    with pytest.raises(openai.APIError, match=r"^The vLLM server"):
        list(ask(front, stream=True))
    with pytest.raises(openai.BadRequestError, match="repetition_penalty"):
        ask(front, extra_body={"repetition_penalty": 2})
    with pytest.raises(openai.BadRequestError, match="limit is 100"):
        ask(front, "~" * 120)
    with pytest.raises(ValueError, match=r"lora cannot be served\W+lora changes the backbone's weights"):
        Server(models, ServingOptions(port=0, engine="vllm", base_url=front.vllm.url))


@pytest.mark.parametrize("stream", [False, True])
def test_a_front_for_vllm_names_the_reasoning_parser_when_a_reply_is_no_label(front, models, stream):
    tokenizer = models["plain"].tokenizer
    options = {"model": "prompt-tuning", "stream": stream, "extra_body": {"constrain_labels": True}}

    def spelling(text):
        ids = [tokenizer.encode(letter, add_special_tokens=False)[0] for letter in text]
        return lambda body: [(0, [*ids, tokenizer.eos_token_id], "stop")]

    front.vllm.says = spelling("green")
    reply = ask(front, **options)
    assert "".join([own.choices[0].delta.content or "" for own in reply] if stream else texts(reply)) == "green"
    front.vllm.says = spelling("blue")
    with pytest.raises(openai.InternalServerError, match=r"502.*--reasoning-parser") as failure:
        ask(front, **options)
    assert front.vllm.url not in str(failure.value)


def test_the_servers_penalty_replaces_the_models_and_the_bare_backbone_has_none(front, folders):
    penalised = load([folders["plain"]], Loading(dtype="float32"), embeddings_only=False)
    model = penalised["plain"]
    model.generation_config.repetition_penalty = model.backbone.generation_config.repetition_penalty = 3.0
    expected = [[solved(model, repetition_penalty=penalty)[0].text] for penalty in (1.0, 3.0)]
    with running(penalised, repetition_penalty=1.0) as local:
        assert [texts(ask(local)), texts(ask(local, extra_body={"repetition_penalty": 3}))] == expected
    assert expected[0] != expected[1]

    remote = {"engine": "vllm", "base_url": front.vllm.url}
    front.vllm.says = lambda body: [(0, [50] * TOKENS, "length")]
    with pytest.raises(ValueError, match=r"plain cannot be served.*--repetition-penalty 1"):
        Server(penalised, ServingOptions(port=0, **remote))
    with running(penalised, repetition_penalty=1.0, **remote) as turned_off:
        assert ask(turned_off).usage.completion_tokens == TOKENS
    model.generation_config.repetition_penalty = None
    with running(penalised, **remote) as unpenalised:
        assert ask(unpenalised, model=unpenalised.bare).usage.completion_tokens == TOKENS


@pytest.mark.slow
def test_the_command_takes_its_key_from_the_environment_and_sigterm_finishes_a_stream(folders, models, monkeypatch):
    monkeypatch.setenv("SOFTCOT_API_KEY", KEY)
    command = [sys.executable, "-m", "softcot_hf", "serve", folders["plain"], "--port=0", "--batch-size=8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = openai.OpenAI(base_url=re.search(r"http\S+", process.stdout.readline())[0], api_key=KEY)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
            chunks = client.chat.completions.create(model="plain", messages=chat("?"), stream=True, n=8, seed=0)
            process.send_signal(signal.SIGTERM)
            written = [""] * 8
            for chunk in chunks:
                written[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert written == [chain.text for chain in solved(models["plain"], "?", num_chains=8, seed=0, max_new_tokens=512)]


@pytest.mark.slow
def test_transformers_serve_answers_with_the_thoughts(folders, models, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = ["--trust-remote-code", "--host=127.0.0.1", "--port=0", "--log-level=info"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folders["plain"], *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"running on (http\S+)", line)))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            options = {"model": folders["plain"], "messages": chat("?"), "max_tokens": TOKENS, "temperature": 0}
            assert texts(client.chat.completions.create(**options)) == [solved(models["plain"], "?")[0].text]
        finally:
            process.kill()


@pytest.mark.slow
def test_the_benchmarks_clients_get_solves_replies(python, saved):
    flags = ["--model", saved, "--data=demo", "--questions=8", "--tokens=4", "--every=2", "--requests=32"]
    printed = python(ROOT / "benchmarks/serving.py", *flags, "--work", "speed", "memory")
    assert "8 of 8 replies identical" in printed and "4 of 4 identical" in printed and "after 32 requests" in printed
