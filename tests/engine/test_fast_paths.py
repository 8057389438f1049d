"""Batched attention, drafts, the assistant's batches and cached prompts give the plain results."""

import warnings
from random import Random

import plain
import pytest
import torch
from plain import QUESTIONS
from tiny import stock_model
from torch.testing import assert_close
from transformers import DataCollatorForSeq2Seq

from engine.test_attention import batch, loss_and_gradient, plain_loss
from engine.test_engine import ENDS, PROMPTS, SLOT, decoded, drain, expected, pass_trials, request, settings, tokens_of
from softcot_hf import ProjectorTrainingArguments, tokenize_example, train_gold
from softcot_hf.data.generated import demo_rows
from softcot_hf.engine import attention, continuous, kernels, loss, open_engine
from softcot_hf.engine.constraints import Choices
from softcot_hf.engine.loss import packed_loss
from softcot_hf.engine.pool import Step
from softcot_hf.engine.prefill import last_states
from softcot_hf.engine.spans import Spans

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_each_kind_of_attention_gives_the_plain_tokens_loss_and_gradients(model_type, kernel):
    model, inputs = stock_model(model_type), batch(stock_model(model_type))
    requests = [request(model, ids, settings(repetition_penalty=1.3)) for ids in [[30, 31], *PROMPTS]]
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


def test_rows_of_any_lengths_give_their_own_last_states(kernel):
    model, draw = stock_model("mistral"), Random(0)
    for start, lengths in [(0, [2]), (0, [2, 9]), (5, [2, 2, 7]), (3, [150, *[4] * 12])]:
        rows = [[7] * start + [draw.randrange(8, 96) for _ in range(length)] for length in lengths]
        wanted = torch.cat([model.model(torch.tensor([row])).last_hidden_state[:, -2:] for row in rows])
        assert_close(last_states(model, rows, 2), wanted, **CLOSE)


def test_a_long_row_pads_only_a_few_short_ones():
    lengths = [4] * 12 + [150]
    assert list(map(len, Spans(lengths, [0] * 13, lengths)._rows_by_size)) == [4, 9]


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_long_prefix_that_rows_share_wholly_partly_or_not_gives_the_plain_tokens(model_type, kernel):
    model, start = stock_model(model_type), [Random(i).randrange(96) for i in range(180)]
    requests = [request(model, [*start[:length], *ids]) for length in (180, 70, 0) for ids in PROMPTS[:3]]
    engine = open_engine(model, 4)
    for one in requests[:3]:
        engine.add(one)
    events = engine.step()
    assert engine.decoders[0].batch.apart == (kernel == "row by row")
    for one in requests[3:]:
        engine.add(one)
    events += drain(engine)
    assert [[tokens_of(events, n)] for n in range(len(requests))] == expected(model, requests)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_prompts_that_have_a_longer_prefix_still_read_the_start_of_all_in_place(model_type):
    model, start = stock_model(model_type), [Random(i).randrange(96) for i in range(120)]
    endings = [[30, 5], *([*range(40, 80), last] for last in (6, 7, 8)), [31, 5]]
    requests, engine = [request(model, [*start, *ending]) for ending in endings], open_engine(model, 5)
    for one in requests:
        engine.add(one)
    events, (decoder, *_) = engine.step(), engine.decoders
    assert sorted(len(prefix.embeds) for prefix in decoder.prefixes.kept) == [120, 160]
    assert [region.shared for region in decoder.batch.regions] == [120] * 5
    events += drain(engine)
    assert [[tokens_of(events, n)] for n in range(len(requests))] == expected(model, requests)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 5}, {"repetition_penalty": 1.5}], ids=str)
def test_drafts_change_no_token_whether_they_are_right_or_wrong(model_type, options, monkeypatch):
    model, draw, steps = stock_model(model_type), Random(0), []
    asked = request(model, PROMPTS[2], settings(eos_token_id=None, **options), steps=30)
    ((wanted,),) = expected(model, [asked])

    def draft(chain):
        return [i if draw.random() < 0.8 else 1 for i in wanted[len(chain.tokens) : -1][: draw.randrange(4)]]

    run = pass_trials(model) and Step.run
    monkeypatch.setattr(continuous, "look_up_draft", draft)
    monkeypatch.setattr(Step, "run", lambda *args: steps.append(1) or run(*args))
    assert decoded(open_engine(model), [asked]) == [[wanted]] and len(steps) < 22


def test_a_reply_that_repeats_the_prompt_takes_fewer_steps(monkeypatch):
    model, words, steps, run = stock_model("llama"), [i for i in range(30, 60) if i not in ENDS][:20], [], Step.run
    pass_trials(model.bfloat16()), pass_trials(model.float())
    monkeypatch.setattr(Step, "run", lambda *args: steps.append(1) or run(*args))
    asked = request(model, [*words, SLOT, 60], steps=40, constraint=Choices(["the prompt"], [words]))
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
    assert torch.equal(train("killed").projector.weight, whole.projector.weight) and not whole.method.cached_prompts


@pytest.mark.parametrize("model_type", ["llama", "granite", "cohere"])
@pytest.mark.parametrize("trains_head", [False, True])
def test_logits_in_chunks_give_the_plain_loss_and_gradients(model_type, trains_head, monkeypatch):
    model, sizes = stock_model(model_type), []
    model.lm_head.requires_grad_(trains_head).register_forward_hook(lambda *given: sizes.append(len(given[2])))
    wanted = *loss_and_gradient(plain_loss, model, inputs := batch(model)), model.lm_head.weight.grad
    model.zero_grad()
    monkeypatch.setattr(loss, "_LOGITS_AT_A_TIME", 4 * 96)
    with warnings.catch_warnings(action="error"):
        assert_close((*loss_and_gradient(packed_loss, model, inputs), model.lm_head.weight.grad), wanted, **CLOSE)
    assert sizes[-1:] == [9] if trains_head else sizes[-3:] == [4, 4, 1]


def test_a_head_that_does_more_than_is_known_gives_all_its_logits_at_once():
    model = stock_model("granite")
    model.config.logit_scale = 3  # which Granite ignores
    with pytest.warns(UserWarning, match="other logits when its head runs apart"):
        assert_close(*(loss_and_gradient(own, model, batch(model)) for own in (packed_loss, plain_loss)), **CLOSE)


DENSE = {"num_local_experts": 0, "shared_intermediate_size": 48, "residual_multiplier": 0.3}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "smollm3")),
        ("granite", {"residual_multiplier": 0.3}),
        ("granitemoehybrid", DENSE),
        ("granitemoehybrid", DENSE | {"position_embedding_type": "nope"}),
    ],
)
def test_lean_layers_give_the_models_own_logits_and_gradients(model_type, changes):
    model, ids = stock_model(model_type, **changes), torch.arange(1, 20)
    for copied in (kernels.inference_copy(model), loss.training_copy(model)):
        assert {type(layer) for layer in copied.model.layers} == {kernels._LeanLayer}
    found = attention.Packing([attention.Segment(model.get_input_embeddings()(ids))]).run(copied)
    assert_close(found, model(ids[None]).logits[0], **CLOSE)
    assert_close(*(loss_and_gradient(own, model, batch(model)) for own in (packed_loss, plain_loss)), **CLOSE)


def test_lean_layers_that_give_other_logits_are_not_used(monkeypatch):
    model = stock_model("llama")
    monkeypatch.setattr(kernels, "_normed", lambda hidden, _: hidden)
    requests = [request(model, ids) for ids in PROMPTS]
    with pytest.warns(UserWarning, match="keeps its own, slower layers, because it gives other logits"):
        assert decoded(open_engine(model), requests) == expected(model, requests)


def test_a_trial_is_against_the_weights_of_its_own_time():
    model = stock_model("llama")
    loss_and_gradient(packed_loss, model, batch(model))
    model.lm_head.weight.neg_()  # as training changes a tuned copy between the first loss and the first reply
    with warnings.catch_warnings(action="error"):
        pass_trials(model)
