"""Every recipe reads the prompts' tuned start once, and still follows the plain gradient."""

from types import SimpleNamespace

import plain
import pytest
import torch
from engine.test_shared_start import passes  # noqa: F401
from plain import QUESTIONS
from torch.testing import assert_close
from transformers import DataCollatorForSeq2Seq

from softcot_hf import SoftCoTForCausalLM, tokenize_example
from softcot_hf.training.groups import GroupAdvantages
from softcot_hf.training.policy_update import Policy

CHAINS, ADVANTAGES = [[5, 6, 7], [9], [8, 8]], [1.0, -0.25, -0.75]
CLOSE = {"atol": 2e-4, "rtol": 2e-3}
EARLIER = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "4"}]


@pytest.fixture(params=["frame", "lora"])
def tuned(request, pair, tiny):
    if request.param == "frame":
        model = pair(tune_frame=True)
        model.method.read_ahead(QUESTIONS, model.config.num_thoughts)  # so that only the backbone's passes are counted
    else:
        model = SoftCoTForCausalLM.from_models(tiny("llama"), method="lora")
    torch.manual_seed(0)
    for weight in model.method.parameters():
        weight.data += 0.01 * torch.randn_like(weight) * weight.requires_grad
    return model.eval()


@pytest.fixture(params=[False, True], ids=["stored", "checkpointed"])
def runs(request, tuned):
    """How often a layer runs for one forward and one backward pass."""
    if request.param:
        tuned.gradient_checkpointing_enable({"use_reentrant": True})
    return 1 + request.param


def groups_of(rows):
    groups = (SimpleNamespace(row=row, tokens=CHAINS, log_probs=None) for row in range(len(rows)))
    return [GroupAdvantages(group, ADVANTAGES) for group in groups]


def prompt_ids(model, row):
    chat = [*row.get("earlier_turns", ()), *plain.chat(row["question"])]
    return model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def distributions(model, row, chain):
    """One chain alone, through the stock language model."""
    ids = prompt_ids(model, row)
    logits = model.language_model(inputs_embeds=model.prompt_embeds(torch.tensor([ids + chain]))).logits[0]
    return (logits[len(ids) - 1 : -1] / 0.7).log_softmax(-1)


def common_start(rows):
    return next(place for place, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1)


@pytest.mark.parametrize("turns", [[], EARLIER], ids=["one turn", "mixed chats"])
def test_an_update_runs_the_start_forward_once_and_backward_once(tuned, runs, turns, passes):  # noqa: F811
    rows = [{"question": QUESTIONS[0]}, {"question": QUESTIONS[1], "earlier_turns": turns}, {"question": QUESTIONS[2]}]
    policy, groups = Policy(tuned, rows, 0.7, 2), groups_of(rows)
    chosen = [[distributions(tuned, row, own)[range(len(own)), own] for own in CHAINS] for row in rows]
    loss = -sum(advantage * own.sum() for group in chosen for advantage, own in zip(ADVANTAGES, group, strict=True))
    wanted = torch.cat([own.flatten() for own in torch.autograd.grad(loss, policy.weights)])
    policy.recall_log_probs(groups)
    assert_close([own.group.log_probs for own in groups], [torch.cat(own).tolist() for own in chosen], **CLOSE)
    passes.clear()
    policy.set_gradients(groups)
    found = torch.cat([weight.grad.flatten() for weight in policy.weights])
    assert_close(found / found.norm(), wanted / wanted.norm(), **CLOSE)
    if not turns:
        prompts = [prompt_ids(tuned, row) for row in rows]
        shared = common_start(prompts)
        own_tokens = [len(prompt) - shared + chains for prompt in prompts for chains in (2, 1)]
        assert shared > 5 and sorted(passes) == sorted([shared, *own_tokens] * runs)


@pytest.mark.parametrize("questions", [QUESTIONS[:3], QUESTIONS[:1]], ids=["three", "one"])
def test_the_pass_for_the_divergence_reads_the_start_once(tuned, questions, passes):  # noqa: F811
    rows = [{"question": question} for question in questions]
    wanted = torch.cat([distributions(tuned, row, CHAINS[0]) for row in rows])
    passes.clear()
    assert_close(Policy(tuned, rows, 0.7, 2).predictions(groups_of(rows)), wanted, **CLOSE)
    prompts = [prompt_ids(tuned, row) for row in rows]
    saved = (len(rows) - 1) * common_start(prompts) if rows[1:] else 0
    assert passes == [sum(len(prompt) + 2 for prompt in prompts) - saved]


def test_a_step_on_gold_replies_reads_the_start_once(tuned, runs, kernel, passes):  # noqa: F811
    examples = [tokenize_example(tuned.tokenizer, question, "7") for question in QUESTIONS[:3]]
    batch, rows = DataCollatorForSeq2Seq(tuned.tokenizer)(examples), [example["input_ids"] for example in examples]
    weights = [weight for weight in tuned.method.parameters() if weight.requires_grad]
    losses = [tuned.train()(**batch, skip_logits=fast).loss for fast in (True, False)]
    assert passes[-1] == sum(len(row) - 1 for row in rows) - 2 * common_start(rows)
    assert_close(*((loss, torch.autograd.grad(loss, weights)) for loss in losses), **CLOSE)
