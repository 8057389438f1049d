"""The method written out plainly: one row, no cache, no padding, and none of the library's own steps."""

import torch
from transformers import AutoTokenizer

from softcot_hf.methods.interface import Question

SOFTCOT_EVALUATES = ["zero-shot", "few-shot", "cot-unk", "assist-cot", "softcot", "shuffled", "mean"]
QUESTIONS = [
    "Ava has 3 cards and buys 4 more. How many cards does Ava have now?",
    "What is 9 - 2?",
    "Ben puts 36 beads into bags of 4.\nEach bag is red. How many bags does Ben fill in all?",
    "How many?",
    "Chen makes 6 cookies every day. How many in 5 days?",
]


def chat(question):
    return [{"role": "user", "content": question}]


def prompts(model, questions, **options):
    chats = [chat(question) for question in questions]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True} | options
    return model.tokenizer.apply_chat_template(chats, **options)


def prompt(model, question, **options):
    return prompts(model, [question], **options)["input_ids"][0].tolist()


def states(model, question, count):
    config = model.config
    tokenizer = AutoTokenizer.from_pretrained(model.assistant.name_or_path)
    text = tokenizer.encode(f"{config.assistant_instruction}\n\n{question}\n\n".removeprefix("\n\n"))
    placeholders = (tokenizer.encode(config.placeholder, add_special_tokens=False) * count)[:count]
    return model.assistant.base_model(torch.tensor([text + placeholders])).last_hidden_state[0, -count:].float()


def thoughts(model, question, count):
    return model.projector(states(model, question, count))


def embeds(model, ids, question, given=None):
    table, slot = model.backbone.get_input_embeddings(), model.config.slot_id
    if slot not in ids:
        return table(torch.tensor(ids))
    first, count = ids.index(slot), ids.count(slot)
    before, after = (table(torch.tensor(part, dtype=torch.long)) for part in (ids[:first], ids[first + count :]))
    return torch.cat([before, (thoughts(model, question, count) if given is None else given).to(before), after])


def logits(model, ids, question):
    return model.backbone(inputs_embeds=embeds(model, ids, question)[None]).logits[0]


def loss(model, examples, questions):
    terms = []
    for example, question in zip(examples, questions, strict=True):
        scores = logits(model, example["input_ids"], question).log_softmax(-1)
        terms += [-scores[i, label] for i, label in enumerate(example["labels"][1:]) if label != -100]
    return torch.stack(terms).mean()


@torch.no_grad()
def greedy(model, ids, question, steps, given=None):
    sequence, new = embeds(model, ids, question, given), []
    ends = model.generation_config.eos_token_id
    while len(new) < steps and not set(new) & set(ends if isinstance(ends, list) else [ends]):
        scores = model.backbone(inputs_embeds=sequence[None]).logits[0, -1]
        new.append(next(i for i in scores.topk(2).indices.tolist() if i != model.config.slot_id))
        sequence = torch.cat([sequence, model.backbone.get_input_embeddings()(torch.tensor(new[-1:]))])
    return new


def thoughts_for(model, questions, count):
    """The model's own first set of thoughts for each question."""
    return model.method.thoughts([Question(question) for question in questions], count)[:, 0]
