"""Batched attention, drafts, the assistant's batches and cached prompts give the plain results."""

from random import Random

import plain
import pytest
import torch
from plain import QUESTIONS
from test_attention import batch, loss_and_gradient, plain_loss
from test_engine import ENDS, PROMPTS, SLOT, decoded, expected, request, settings
from tiny import stock_model
from torch.testing import assert_close
from transformers import DataCollatorForSeq2Seq

from softcot_hf import ProjectorTrainingArguments, tokenize_example, train_gold
from softcot_hf.data.generated import demo_rows
from softcot_hf.engine import Choices, attention, continuous, kernels, loss, open_engine
from softcot_hf.engine.continuous import Step
from softcot_hf.engine.loss import packed_loss
from softcot_hf.engine.prefill import last_states

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(params=[False, True], ids=["as on a CPU", "as on a GPU"])
def together(request, monkeypatch):
    monkeypatch.setattr(attention, "rows_run_together", lambda _: request.param)
    return request.param


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_rows_attended_together_give_the_plain_tokens_loss_and_gradients(model_type, monkeypatch):
    monkeypatch.setattr(attention, "rows_run_together", lambda _: True)
    model, inputs = stock_model(model_type), batch(stock_model(model_type))
    requests = [request(model, ids, settings(repetition_penalty=1.3)) for ids in PROMPTS]
    assert decoded(open_engine(model, 3), requests) == expected(model, requests)
    assert_close(*(loss_and_gradient(own, model, inputs) for own in (packed_loss, plain_loss)), **CLOSE)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma3_text", "gpt2"])
def test_last_states_come_from_the_fast_kernels_and_are_the_plain_ones(model_type, monkeypatch):
    model, used = stock_model(model_type), []
    rows = [[7, 8, 9, *range(20, 20 + length)] for length in (3, 9, 5)]
    wanted = torch.cat([model.base_model(torch.tensor([row])).last_hidden_state[:, -3:] for row in rows])
    monkeypatch.setattr(kernels, "best_kernel", lambda: lambda layer, x: used.append(1) or kernels.blocked(layer, x))
    assert_close(last_states(model, rows, 3), wanted, **CLOSE)
    assert bool(used) == (model_type != "gpt2")  # whose layers are Conv1D


def test_rows_of_any_lengths_give_their_own_last_states(together, monkeypatch):
    model, draw, calls = stock_model("mistral"), Random(0), []
    attend = attention.scaled_dot_product_attention
    monkeypatch.setattr(
        attention, "scaled_dot_product_attention", lambda *a, **k: calls.append(len(a[0])) or attend(*a, **k)
    )
    for start, lengths in [(0, [2]), (0, [2, 9]), (5, [2, 2, 7]), (3, [150, *[4] * 12])]:
        rows = [[7] * start + [draw.randrange(8, 96) for _ in range(length)] for length in lengths]
        wanted = torch.cat([model.model(torch.tensor([row])).last_hidden_state[:, -2:] for row in rows])
        calls.clear()
        assert_close(last_states(model, rows, 2), wanted, **CLOSE)
    # In each of the two layers, a CPU attends row by row. Elsewhere, the long row pads only a few of the short ones.
    assert calls == ([4, 10] if together else [1] * 14) * 2


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_chains_of_uneven_lengths_give_the_plain_tokens_row_by_row(model_type, together, monkeypatch):
    model, calls, attend = stock_model(model_type), [], Step._attend_row_by_row
    monkeypatch.setattr(Step, "_attend_row_by_row", lambda *args: calls.append(1) or attend(*args))
    requests = [request(model, ids, settings(repetition_penalty=1.3)) for ids in [[30, 31], *PROMPTS]]
    wanted = expected(model, requests)
    assert decoded(open_engine(model, 3), requests) == wanted and not calls  # so little padding is not worth it
    monkeypatch.setattr(continuous, "_KEYS_IN_A_CALL", 0)
    assert decoded(open_engine(model, 3), requests) == wanted and bool(calls) != together


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_long_shared_prefix_gives_the_plain_tokens(model_type, together):
    model, start = stock_model(model_type), [Random(i).randrange(96) for i in range(70)]
    requests = [request(model, [*start, *ids]) for ids in PROMPTS]
    assert decoded(open_engine(model, 3), requests) == expected(model, requests)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5}, {"repetition_penalty": 1.5}], ids=str)
def test_drafts_change_no_token_whether_they_are_right_or_wrong(model_type, options, monkeypatch):
    model, draw, steps = stock_model(model_type), Random(0), []
    asked = request(model, PROMPTS[2], settings(eos_token_id=None, **options), steps=30)
    ((wanted,),) = expected(model, [asked])

    def draft(chain):
        return [i if draw.random() < 0.8 else 1 for i in wanted[len(chain.tokens) : -1][: draw.randrange(4)]]

    run = Step.run
    monkeypatch.setattr(continuous, "look_up_draft", draft)
    monkeypatch.setattr(Step, "run", lambda *args: steps.append(1) or run(*args))
    assert decoded(open_engine(model), [asked]) == [[wanted]] and len(steps) < 22


def test_a_reply_that_repeats_the_prompt_takes_fewer_steps(monkeypatch):
    model, words, steps, run = stock_model("llama"), [i for i in range(30, 60) if i not in ENDS][:20], [], Step.run
    monkeypatch.setattr(Step, "run", lambda *args: steps.append(1) or run(*args))
    asked = request(model, [*words, SLOT, 60], steps=40, choices=Choices(["the prompt"], [words]))
    assert decoded(open_engine(model), [asked]) == expected(model, [asked]) and len(steps) == 7
    steps.clear()
    assert decoded(open_engine(model.bfloat16()), [asked])[0][0][:-1] == words and len(steps) == 21  # with no drafts


def test_the_assistant_reads_waiting_questions_in_bounded_batches(model, read):
    questions = [row["question"] for row in demo_rows("test")[:40]]
    read.clear()
    found = model.solve(questions, max_new_tokens=2, batch_size=3)
    assert read == [32, 8] and not model._thought_queue.waiting
    for index in (0, 31, 32, 39):
        wanted = plain.greedy(model, plain.prompt(model, questions[index]), questions[index], 2)
        assert found[index].chains[0].token_ids == wanted


@pytest.mark.parametrize("budget", [0, 2**30])
def test_cached_prompts_give_the_plain_loss_and_are_not_read_again(pair, monkeypatch, read, budget):
    model, reads = pair(projector_init="plain"), []
    examples = [tokenize_example(model.tokenizer, question, "7") for question in QUESTIONS]
    wanted = plain.loss(model, examples, QUESTIONS)
    model.cache_prompts(examples[:4], budget)
    read.clear()
    original = loss.read_prompts
    monkeypatch.setattr(loss, "read_prompts", lambda *args: reads.append(len(args[1])) or original(*args))
    found = model.train()(**DataCollatorForSeq2Seq(model.tokenizer)(examples), skip_logits=True).loss
    assert reads == [1 if budget else 5] and read == [1]
    assert_close(*((own, *torch.autograd.grad(own, model.projector.weight)) for own in (found, wanted)), **CLOSE)


def test_several_epochs_read_each_prompt_once_and_resume_exactly(pair, data, tmp_path, monkeypatch, kill_after):
    def train(name):
        args = ProjectorTrainingArguments(str(tmp_path / name), num_train_epochs=3, save_steps=2, eval_strategy="no")
        train_gold(model := pair(), data, args, validation_rows=0)
        return model

    monkeypatch.setattr(loss, "read_prompts", None)  # which a step would call for a prompt that is not cached
    whole = train("whole")
    kill_after(5)
    with pytest.raises(KeyboardInterrupt):
        train("killed")
    assert torch.equal(train("killed").projector.weight, whole.projector.weight) and not whole._cached_prompts


def test_a_gpu_trains_by_transformers_own_path(model, monkeypatch):
    monkeypatch.setattr(loss, "input_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(attention.Packing, "run", None)
    inputs = DataCollatorForSeq2Seq(model.tokenizer)([tokenize_example(model.tokenizer, "Why?", "7")])
    assert model.train()(**inputs, skip_logits=True).logits is not None


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "smollm3"])
def test_lean_layers_give_the_models_own_logits(model_type):
    model, ids = stock_model(model_type), torch.arange(1, 20)
    copied = kernels.inference_copy(model)
    assert {type(layer) for layer in copied.model.layers} == {kernels._LeanLayer}
    found = attention.Packing([attention.Segment(model.get_input_embeddings()(ids))]).run(copied, range(19))
    assert_close(found, model(ids[None]).logits[0], **CLOSE)
