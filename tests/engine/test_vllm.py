"""The vllm engine, against a stand-in on loopback that decodes with the tiny backbone."""

import base64
import io
import json
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from evaluation.test_evaluation import samples
from plain import QUESTIONS
from released.stored import restore
from released.write import frozen_models_by_name
from transformers import AutoModel, AutoModelForCausalLM

from softcot_hf import SoftCoTForCausalLM
from softcot_hf.engine import vllm


class StandIn(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        self.reply(200, {"object": "list", "data": [{"id": self.server.name}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        if self.server.fails(len(self.server.requests)):
            return self.reply(503, {"error": {"message": "The engine is dead."}})
        embeds = torch.load(io.BytesIO(base64.b64decode(request["prompt_embeds"])), weights_only=True)
        options = {"max_new_tokens": request["max_tokens"], "eos_token_id": request["stop_token_ids"]}
        ids = self.server.backbone.generate(inputs_embeds=embeds[None], **options)[0].tolist()
        self.reply(200, {"choices": [{"index": i, "text": "", "token_ids": ids} for i in range(request["n"])]})


@pytest.fixture
def server(serve, tiny):
    server = serve(StandIn)
    server.name, server.backbone = tiny("llama"), AutoModelForCausalLM.from_pretrained(tiny("llama"))
    server.requests, server.fails = [], lambda number: False
    server.options = {"engine": "vllm", "base_url": server.url, "max_new_tokens": 6}
    return server


def test_the_server_gives_the_local_answers_with_no_backbone_layers_here(server, model, saved):
    light = SoftCoTForCausalLM.from_pretrained(saved, embeddings_only=True)
    assert not [name for name, _ in light.backbone.named_parameters() if "layers" in name or "head" in name]
    server.fails = lambda number: number == 2  # which is tried again
    assert light.solve(QUESTIONS, **server.options) == model.solve(QUESTIONS, max_new_tokens=6)
    with pytest.raises(ValueError, match="embeddings_only"):
        light.solve(QUESTIONS)


def test_sampling_settings_are_sent_and_an_openai_key_is_not(server, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    assert len(model.solve(QUESTIONS[:1], num_chains=3, temperature=0.6, top_k=7, **server.options)[0].chains) == 3
    (request,) = server.requests
    assert (request["n"], request["temperature"], request["top_k"]) == (3, 0.6, 7) and "private" not in request["key"]


def test_a_server_that_dies_loses_no_finished_row(server, softcot, refused, saved, tmp_path):
    command = ["eval", saved, "--data=demo", "--limit=4", "--max-new-tokens=4", "--batch-size=1", "--output-dir"]
    remote = [*command, tmp_path / "remote", "--engine=vllm", "--base-url", server.url]
    server.fails = lambda number: number > 6
    assert "The engine is dead" in refused(*remote)
    assert len(samples(tmp_path / "remote")) == 6 and len(server.requests) == 6 + 1 + vllm.RETRIES
    server.requests, server.fails = [], lambda number: False
    softcot(*remote)
    softcot(*command, tmp_path / "local")
    assert len(server.requests) == 10 and samples(tmp_path / "remote") == samples(tmp_path / "local")


def test_another_model_or_an_option_that_the_server_lacks_is_refused(server, model):
    with pytest.raises(ValueError, match="cannot apply num_beams"):
        model.solve(QUESTIONS, num_beams=2, **server.options)
    server.name = "other/model"
    with pytest.raises(ValueError, match="serves other/model, not the backbone"):
        model.solve(QUESTIONS, **server.options)


def test_a_model_with_a_penalty_is_refused_until_it_is_turned_off(server, softcot, refused, model, tmp_path):
    expected = model.solve(QUESTIONS, max_new_tokens=6)
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(folder := tmp_path / "model")
    flags = ["--max-new-tokens=4", "--engine=vllm", "--base-url", server.url]
    ask = ["ask", folder, QUESTIONS[0], *flags]
    evaluate = ["eval", folder, "--data=demo", "--limit=2", "--output-dir", tmp_path / "results", *flags]
    with pytest.raises(ValueError, match=r"repetition_penalty=1\.5.*repetition_penalty=1\.0"):
        model.solve(QUESTIONS, **server.options)
    for command in (ask, evaluate, ["serve", folder, "--port=0", *flags]):
        assert "--repetition-penalty 1" in refused(*command)
    assert not server.requests
    assert model.solve(QUESTIONS, repetition_penalty=1.0, **server.options) == expected
    assert softcot(*ask, "--repetition-penalty=1") == softcot(*ask[:4], "--repetition-penalty=1")
    softcot(*evaluate, "--repetition-penalty=1")
    assert len(samples(tmp_path / "results")) == 8


def test_a_server_that_ignores_the_labels_gives_an_error(server, tiny):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), method="prompt-tuning", labels=["red", "green"])
    with pytest.raises(ConnectionError, match=r"none of the labels.*--reasoning-parser"):
        model.solve(QUESTIONS, constrain_labels=True, **server.options)


def test_training_validates_on_the_server(server, softcot, train, tmp_path):
    flags = ["--max-steps=1", "--engine=vllm", "--base-url", server.url]
    assert "held-out questions" in softcot(*train, *flags, "--output-dir", tmp_path / "out")
    assert server.requests


def test_a_released_model_is_refused_until_its_stored_penalty_is_turned_off(server, tmp_path):
    with frozen_models_by_name(tmp_path):
        model = AutoModel.from_pretrained(restore("19e75b3", tmp_path / "released") / "penalised")
    server.name, server.backbone = "tiny/llama", model.backbone
    with pytest.raises(ValueError, match=r"repetition_penalty=1\.5.*--repetition-penalty 1"):
        model.solve(QUESTIONS, **server.options)
    local = model.solve(QUESTIONS, max_new_tokens=6, repetition_penalty=1.0)
    assert model.solve(QUESTIONS, repetition_penalty=1.0, **server.options) == local
