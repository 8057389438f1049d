"""A released model that stores its backbone's repetition penalty, on the vllm engine."""

from pathlib import Path

import pytest
from plain import QUESTIONS
from released.write import frozen_models_by_name
from test_vllm import server  # noqa: F401
from transformers import AutoModel


def test_it_is_refused_until_its_penalty_is_turned_off(server, tmp_path):  # noqa: F811
    with frozen_models_by_name(tmp_path):
        model = AutoModel.from_pretrained(Path(__file__).parent / "released/19e75b3/penalised")
    server.name, server.backbone = "tiny/llama", model.backbone
    with pytest.raises(ValueError, match=r"repetition_penalty=1\.5.*--repetition-penalty 1"):
        model.solve(QUESTIONS, **server.options)
    local = model.solve(QUESTIONS, max_new_tokens=6, repetition_penalty=1.0)
    assert model.solve(QUESTIONS, repetition_penalty=1.0, **server.options) == local
