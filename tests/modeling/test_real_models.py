import plain
import pytest
import torch
from plain import QUESTIONS, prompt, prompts
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

from softcot_hf import SoftCoTForCausalLM, tokenize_example

pytestmark = pytest.mark.real
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol():
    model = SoftCoTForCausalLM.from_models(SMOL, SMOL, dtype=torch.float32)
    model.projector.weight.data.normal_(std=0.002, generator=torch.Generator().manual_seed(0))
    return model


def test_no_thoughts_is_the_backbones_own_prompt(smol):
    own = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(plain.chat(QUESTIONS[0]), add_generation_prompt=True)
    assert prompt(smol, QUESTIONS[0], num_thoughts=0) == own.input_ids


def test_generate_and_solve_give_the_plain_tokens(smol):
    expected = [plain.greedy(smol, prompt(smol, question), question, 6) for question in QUESTIONS[:2]]
    assert smol.generate(**prompts(smol, QUESTIONS[:2]), max_new_tokens=6)[:, -6:].tolist() == expected
    assert [s.chains[0].token_ids for s in smol.solve(QUESTIONS[:2], max_new_tokens=6)] == expected


def test_the_fast_loss_has_the_plain_gradient(smol):
    examples = [tokenize_example(smol.tokenizer, question, "7", "3 + 4 = 7.") for question in QUESTIONS[:2]]
    fast = smol(**DataCollatorForSeq2Seq(smol.tokenizer)(examples), skip_logits=True).loss
    slow = plain.loss(smol, examples, QUESTIONS[:2])
    ours, theirs = (torch.autograd.grad(loss, smol.projector.weight)[0] for loss in (fast, slow))
    assert fast.item() == pytest.approx(slow.item(), rel=1e-4) and (ours - theirs).norm() < 1e-3 * theirs.norm()
