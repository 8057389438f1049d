"""Training a model that has probes again: on more rows, on new labels, and from a checkpoint."""

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, fit_probes, train_projector

TOPICS = {"card": "my card is late", "refund": "send the money back", "login": "i cannot log in"}
NEW = {"fraud_or_some_other_crime": "someone stole it all"}


def rows_of(topics, counts=(8, 8, 8, 8), start=0):
    pairs = zip(topics.items(), counts, strict=False)
    return [{"question": f"{text} {start + n}", "answer": key} for (key, text), count in pairs for n in range(count)]


def train(model, rows, folder):
    args = ProjectorTrainingArguments(str(folder), max_steps=1, eval_strategy="no", save_strategy="no")
    train_projector(model, rows, args, validation_rows=0)
    return model


def gives_each_label(model, topics):
    return model.method.sketches([f"{text} 5" for text in topics.values()]) == list(topics)


@pytest.fixture(scope="module")
def folder(tiny, encoder, tmp_path_factory):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder()).train()
    model(**DataCollatorForSeq2Seq(model.tokenizer)(model.training_examples("Why?", "1")))  # which trains nothing
    folder = tmp_path_factory.mktemp("first")
    assert gives_each_label(train(model, rows_of(TOPICS), folder), TOPICS)
    return folder


def test_a_new_label_is_learned_with_more_thoughts_and_the_vectors_stay(folder, tmp_path):
    model = SoftCoTForCausalLM.from_pretrained(folder)
    count, before = (
        model.config.num_thoughts,
        {k: v.clone() for k, v in model.state_dict().items() if "sketcher" not in k},
    )
    fit_probes(model, rows_of(TOPICS | NEW))
    assert gives_each_label(model, TOPICS | NEW) and model.config.num_thoughts > count
    assert model.prompt_for("Why?").ids.count(model.slot_id) == model.config.num_thoughts
    assert all(torch.equal(weight, model.state_dict()[name]) for name, weight in before.items())
    train(SoftCoTForCausalLM.from_pretrained(folder), rows_of(TOPICS | NEW, start=20), tmp_path)
    assert gives_each_label(SoftCoTForCausalLM.from_pretrained(tmp_path), TOPICS | NEW)


def test_a_number_of_thoughts_that_was_given_stays(tiny, encoder):
    model = SoftCoTForCausalLM.from_models(tiny("llama"), encoder(), 28)
    fit_probes(model, rows_of(TOPICS))
    fit_probes(model, rows_of(TOPICS | NEW))
    assert model.config.num_thoughts == 28 and gives_each_label(model, TOPICS | NEW)


def test_rows_that_would_make_it_forget_a_label_are_refused_or_leave_the_probes(folder, tmp_path, capsys):
    model = SoftCoTForCausalLM.from_pretrained(folder)
    before, some = model.weights_fingerprint(), rows_of(TOPICS, (8, 8, 0))
    for call in (fit_probes, lambda *arguments: train(*arguments, tmp_path / "a")):
        with pytest.raises(ValueError, match='knows "login", which these rows lack'):
            call(model, some + rows_of(NEW))
    assert model.weights_fingerprint() == before
    assert gives_each_label(train(SoftCoTForCausalLM.from_pretrained(folder), some, tmp_path / "b"), TOPICS)
    assert "so the probes stay as they are" in capsys.readouterr().out


def test_a_few_new_rows_add_to_what_the_probes_know(folder):
    model, other = SoftCoTForCausalLM.from_pretrained(folder), dict(zip(TOPICS, ["zzz", "qqq", "xxx"], strict=True))
    fit_probes(model, rows_of(other, (2, 2, 2)))
    assert gives_each_label(model, TOPICS) and gives_each_label(model, other)


@pytest.mark.parametrize("topics", [TOPICS, TOPICS | NEW])
def test_the_stock_trainer_resumes_on_more_rows_with_their_probes(tiny, encoder, tmp_path, topics):
    def run(rows, steps, checkpoint):
        fit_probes(model := SoftCoTForCausalLM.from_models(tiny("llama"), encoder()), rows)
        examples = [model.training_examples(row["question"], row["answer"])[0] for row in rows]
        args, collator = TrainingArguments(tmp_path, max_steps=steps, use_cpu=True), DataCollatorForSeq2Seq
        Trainer(model, args, train_dataset=examples, data_collator=collator(model.tokenizer)).train(checkpoint)
        return model

    first = run(rows_of(TOPICS, (9, 6, 3)), 1, None)
    second = run(rows_of(topics, (9, 12, 15, 6)), 2, True)
    assert first.method.fields[0].values != second.method.fields[0].values and gives_each_label(second, topics)
    second.load_state_dict(first.state_dict())
    assert gives_each_label(second, topics) and second.projector.vectors.weight.equal(first.projector.vectors.weight)
