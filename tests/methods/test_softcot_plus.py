"""SoftCoT++."""

import math
from itertools import combinations

import plain
import pytest
import torch
from plain import QUESTIONS, prompt, prompts
from torch.nn.functional import cosine_similarity
from transformers import AutoModel, AutoTokenizer, DataCollatorForSeq2Seq

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, tokenize_example, train_gold, train_projector
from softcot_hf.methods.interface import Question

K = 3


def plain_sets(model, question):
    """One whole pass of the assistant for each set."""
    config = model.config
    tokenizer = AutoTokenizer.from_pretrained(model.assistant.name_or_path)
    text = tokenizer.encode(f"{config.assistant_instruction}\n\n{question}\n\n")
    ids = text + tokenizer.encode(config.placeholder, add_special_tokens=False)[:4]
    words = model.assistant.get_input_embeddings()(torch.tensor(ids))
    sets = []
    for learned in model.method.placeholders.gain * model.method.placeholders.weight:
        embeds = torch.cat([words[:-4], words[-4:] + learned])
        sets.append(model.projector(model.assistant.base_model(inputs_embeds=embeds[None]).last_hidden_state[0, -4:]))
    return sets


@pytest.mark.parametrize("assistant", ["qwen2", "gpt2", "mistral"])
@pytest.mark.parametrize("backbone", ["llama", "gemma2"])
def test_chains_go_round_the_sets(pair, tmp_path, backbone, assistant):
    pair(backbone, assistant, method="softcot++", num_sets=K).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    assert type(model) is SoftCoTForCausalLM
    greedy = model.solve(QUESTIONS[:2], num_chains=5, do_sample=False, max_new_tokens=5, batch_size=4)
    sampled = model.solve(QUESTIONS[:2], num_chains=5, top_k=1, max_new_tokens=5, batch_size=4)
    for question, *solutions in zip(QUESTIONS, greedy, sampled, strict=False):
        ids = prompt(model, question)
        expected = [plain.greedy(model, ids, question, 5, given) for given in plain_sets(model, question)]
        assert len(set(map(tuple, expected))) > 1
        for solution in solutions:
            assert [chain.token_ids for chain in solution.chains] == [expected[n % K] for n in range(5)]
        assert model.generate(**prompts(model, [question]), max_new_tokens=5)[0, len(ids) :].tolist() == expected[0]


@pytest.mark.parametrize("skip_logits", [True, False])
def test_the_loss_adds_the_plain_contrastive_term(pair, skip_logits):
    model = pair(method="softcot++", num_sets=K, contrastive_weight=0.7).train()
    model.projector.weight.data /= 20  # so that the sets are close enough for the term to count
    examples = [tokenize_example(model.tokenizer, q, "7", "So. " * i) for i, q in enumerate(QUESTIONS)]
    torch.manual_seed(1)
    loss = model(**DataCollatorForSeq2Seq(model.tokenizer)(examples), skip_logits=skip_logits).loss
    torch.manual_seed(1)
    terms = []
    for example, question, drawn in zip(examples, QUESTIONS, torch.randint(K, (5,)), strict=True):
        sets = plain_sets(model, question)
        scores = [torch.stack([cosine_similarity(a.flatten(), b.flatten(), 0) for b in sets]) / 0.1 for a in sets]
        apart = sum(-row.log_softmax(0)[k] for k, row in enumerate(scores)) / K
        assert 0.01 < apart < math.log(K)
        embeds = plain.embeds(model, example["input_ids"], question, sets[drawn])
        words = model.backbone(inputs_embeds=embeds[None]).logits[0].log_softmax(-1)
        terms += [0.7 * apart - words[i, label] for i, label in enumerate(example["labels"][1:]) if label != -100]
    expected = torch.stack(terms).mean()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    trained = [model.projector.weight, model.method.placeholders.weight]
    for ours, theirs in zip(torch.autograd.grad(loss, trained), torch.autograd.grad(expected, trained), strict=True):
        assert (ours - theirs).norm() < 0.002 * theirs.norm()


@pytest.mark.parametrize("recipe", ["gold", "equations"])
def test_the_sets_are_apart_before_the_first_step(tiny, tmp_path, recipe):
    torch.manual_seed(0)
    model = SoftCoTForCausalLM.from_models(tiny("qwen2"), tiny("llama"), method="softcot++")
    rows = [{"question": f"Add {n} and 3.", "answer": n + 3} for n in range(4, 24)]
    args = ProjectorTrainingArguments(str(tmp_path), max_steps=1, learning_rate=0, eval_strategy="no")
    train_projector(model, rows, args, recipe=recipe, validation_rows=0)
    sets = model.method.thoughts([Question("Add 50 and 3.")], 4)[0].flatten(1)
    assert max(cosine_similarity(a, b, 0) for a, b in combinations(sets, 2)) < 0.95


def test_the_contrastive_term_pushes_the_sets_apart(tiny, data, tmp_path):
    folders = tiny("llama"), tiny("qwen2")

    def cosine(weight):
        torch.manual_seed(0)
        model = SoftCoTForCausalLM.from_models(*folders, method="softcot++", contrastive_weight=weight)
        args = ProjectorTrainingArguments(str(tmp_path / str(weight)), max_steps=12, eval_strategy="no")
        train_gold(model, data, args)
        first, second, *_ = plain_sets(model, QUESTIONS[0])
        return cosine_similarity(first.flatten(), second.flatten(), 0)

    assert cosine(1.0) < cosine(0.0) - 0.02
