import json
from pathlib import Path

import plain
import pytest
import torch
from plain import QUESTIONS, chat, prompt
from transformers import AutoTokenizer

from softcot_hf import AnswerAccuracy, evaluate_model, extract_answer
from softcot_hf.data.generated import demo_rows
from softcot_hf.prompting.texts import HINT_INSTRUCTION

STEPS = 10


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def samples(folder):
    """Without the timings, in a fixed order."""
    rows = [json.loads(line) | {"seconds": 0} for line in Path(folder, "samples.jsonl").read_text().splitlines()]
    return sorted(rows, key=lambda row: (row["method"], row["seed"], int(row["id"])))


def texts(folder, method):
    return [sample["chains"][0]["text"] for sample in samples(folder) if sample["method"] == method]


def reply(model, ids, question=None, given=None):
    return model.tokenizer.decode(plain.greedy(model, ids, question, STEPS, given), skip_special_tokens=True)


@pytest.fixture
def questions(tmp_path):
    return write_rows(tmp_path / "questions.jsonl", [{"question": question, "answer": "4"} for question in QUESTIONS])


@torch.no_grad()
def test_each_method_writes_what_its_plain_prompt_gives(model, questions, tmp_path):
    example = {"question": "What is 1 + 1?", "answer": "2", "rationale": "Add."}
    options = {"train_data": write_rows(tmp_path / "train.jsonl", [example]), "num_examples": 1, "hint_tokens": 3}
    evaluate_model(
        model, questions, out := tmp_path / "out", methods=plain.SOFTCOT_EVALUATES, max_new_tokens=STEPS, **options
    )

    thoughts = [plain.thoughts(model, question, 4) for question in QUESTIONS]
    small = AutoTokenizer.from_pretrained(model.assistant.name_or_path)
    turns = [*chat(example["question"]), {"role": "assistant", "content": "Add.\nThe answer is 2."}]
    unknown = model.tokenizer.convert_tokens_to_ids("<|reserved_0|>")
    for i, question in enumerate(QUESTIONS):
        ids = prompt(model, question)
        request = small.apply_chat_template(
            chat(f"{HINT_INSTRUCTION}\n\n{question}"), add_generation_prompt=True, return_tensors="pt"
        )
        hint = small.decode(model.assistant.generate(**request, max_new_tokens=3)[0, -3:], skip_special_tokens=True)
        shots = model.tokenizer.apply_chat_template(turns + chat(question), add_generation_prompt=True, num_thoughts=0)
        expected = {
            "softcot": reply(model, ids, question),
            "zero-shot": reply(model, prompt(model, question, num_thoughts=0)),
            "few-shot": reply(model, shots.input_ids),
            "cot-unk": reply(model, [unknown if token == model.slot_id else token for token in ids]),
            "assist-cot": reply(model, prompt(model, f"{question}\n\nHint: {hint.strip()}", num_thoughts=0)),
            "mean": reply(model, ids, given=sum(thoughts) / len(thoughts)),
        }
        assert {name: texts(out, name)[i] for name in expected} == expected
        others = [reply(model, ids, given=other) for other in thoughts[:i] + thoughts[i + 1 :]]
        assert texts(out, "shuffled")[i] in others
    assert texts(out, "shuffled") != texts(out, "softcot") != texts(out, "mean")


def test_the_controls_share_the_assistants_reading(model, questions, tmp_path, read):
    read.clear()
    evaluate_model(model, questions, tmp_path / "out", methods=["softcot", "shuffled", "mean"], max_new_tokens=2)
    model.solve(QUESTIONS[:1], max_new_tokens=2)
    assert read == [len(QUESTIONS), 1]  # in one batch, and nothing is kept


def test_a_projector_that_is_right_where_the_backbone_is_not_is_called_better(model, tmp_path):
    asked = [row["question"] for row in demo_rows("test")[:30]]
    answers = [extract_answer(reply(model, prompt(model, question), question), "text") for question in asked]
    rows = [{"question": q, "answer": answer, "kind": "text"} for q, answer in zip(asked, answers, strict=True)]
    summary = evaluate_model(model, write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", max_new_tokens=STEPS)
    assert list(summary["methods"]) == ["zero-shot", "softcot", "shuffled", "mean"]
    assert summary["methods"]["softcot"]["accuracy"] == 1 and summary["methods"]["zero-shot"]["accuracy"] < 0.2
    verdict = "\n".join(summary["verdict"])
    assert "softcot is better than zero-shot" in verdict and "The thoughts depend on the question" in verdict
    assert "truncation could explain the gap" in verdict
    assert json.loads((tmp_path / "out/summary.json").read_text()) == summary
    scored = AnswerAccuracy(cache_dir=str(tmp_path)).compute(
        predictions=texts(tmp_path / "out", "mean"), references=answers, kind="text"
    )
    assert scored["accuracy"] == pytest.approx(summary["methods"]["mean"]["accuracy"])


@pytest.mark.parametrize("chains", [1, 3])
def test_a_run_killed_in_mid_line_ends_with_the_same_rows(softcot, saved, questions, tmp_path, chains):
    command = ["eval", saved, "--data", questions, "--seeds", 1, 2, f"--num-chains={chains}", "--max-new-tokens=6"]
    softcot(*command, "--output-dir", out := tmp_path / "out")
    whole, content = samples(out), (out / "samples.jsonl").read_bytes()
    assert len(whole) == 4 * 2 * 5 and {len(sample["chains"]) for sample in whole} == {chains}
    assert (whole[0]["chains"] != whole[5]["chains"]) == (chains > 1)  # one question, under each seed
    for kept in (0, len(content) // 7, len(content) // 2, len(content) - 1, len(content)):
        (out / "samples.jsonl").write_bytes(content[:kept])
        softcot(*command, "--output-dir", out, "--batch-size=4")
        assert samples(out) == whole


def test_other_settings_on_the_same_folder_are_refused(softcot, refused, saved, pair, questions, data, tmp_path):
    flags = ["--data", questions, "--max-new-tokens=2", "--output-dir", out := tmp_path / "out"]
    softcot("eval", saved, *flags)
    before = (out / "samples.jsonl").read_bytes()
    other = pair()
    other.projector.bias.data += 1
    other.save_pretrained(tmp_path / "other")
    assert "max_new_tokens was 2, now 3" in refused("eval", saved, *flags, "--max-new-tokens=3")
    assert "do_sample was False, now True" in refused("eval", saved, *flags, "--do-sample")
    assert "data was" in refused("eval", saved, *flags, "--data", data)
    assert "projector was" in refused("eval", tmp_path / "other", *flags)
    assert (out / "samples.jsonl").read_bytes() == before


def test_a_folder_names_every_setting_whichever_methods_ran(model, questions, tmp_path):
    def stored(name, **options):
        evaluate_model(model, questions, tmp_path / name, max_new_tokens=1, limit=2, **options)
        return json.loads((tmp_path / name / "settings.json").read_text())["settings"]

    bare, full = stored("bare", methods=["zero-shot"]), stored("full", do_sample=True, penalize_prompt=False)
    assert bare.keys() == full.keys() >= {"system_prompt", "scorer", "temperature", "verbatim_examples"}
    assert [(own["method"], own["penalize_prompt"]) for own in (bare, full)] == [(None, True), ("softcot", False)]


def test_baselines_need_no_projector(softcot, refused, tiny, data, tmp_path):
    command = ["eval", "--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--data=demo", "--limit=3"]
    command += ["--max-new-tokens=3", "--num-chains=2", "--num-examples=2", "--output-dir", tmp_path / "out"]
    assert "needs a trained projector" in refused(*command, "--methods", "softcot")
    softcot(*command, "--methods", *(methods := ["assist-cot", "cot-unk", "few-shot", "zero-shot"]))
    assert [sample["method"] for sample in samples(tmp_path / "out")[::3]] == methods


def test_test_questions_that_were_trained_on_are_reported(softcot, tiny, data, tmp_path):
    models = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2")]
    training = ["--data", data, "--recipe=gold", "--validation-rows=0", "--max-steps=1"]
    softcot("train", *models, *training, "--output-dir", tmp_path / "m")
    rows = [demo_rows("test")[0], *(row | {"question": row["question"].upper()} for row in demo_rows("train")[:2])]
    flags = ["--data", write_rows(tmp_path / "a.jsonl", rows), "--max-new-tokens=2", "--output-dir", tmp_path / "out"]
    assert "2 of 3 test questions occur in the training data" in softcot("eval", tmp_path / "m", *flags)


def test_a_question_too_long_is_counted_and_not_scored(model, tmp_path):
    rows = [{"question": question, "answer": "4"} for question in [*QUESTIONS[:2], "Why? " * 400]]
    summary = evaluate_model(model, write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out", max_new_tokens=2)
    assert {(own["questions"], own["too_long"], own["scored"]) for own in summary["methods"].values()} == {(3, 1, 2)}
    assert "1 of 3 questions are too long for zero-shot, softcot, shuffled and mean," in summary["verdict"][-1]


@pytest.mark.slow
def test_two_processes_give_the_rows_of_one(softcot, two_processes, saved, questions, tmp_path):
    command = ["eval", saved, "--data", questions, "--max-new-tokens=8", "--output-dir"]
    softcot(*command, tmp_path / "one")
    printed = two_processes("-m", "softcot_hf", *command, tmp_path / "two")
    assert samples(tmp_path / "two") == samples(tmp_path / "one") and printed.count("5 test questions") == 1


@pytest.mark.slow
def test_lm_eval_gets_the_same_replies(model, saved, python, questions, tmp_path):
    task = {
        **{"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": questions}}},
        **{"test_split": "test", "output_type": "generate_until", "doc_to_text": "question", "doc_to_target": "answer"},
        "generation_kwargs": {"until": ["NEVER"], "max_gen_toks": STEPS, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    flags = ["--model=hf", f"--model_args=pretrained={saved},trust_remote_code=True", "--apply_chat_template"]
    flags += ["--tasks=own.yaml", "--device=cpu", "--batch_size=3", "--log_samples", "--output_path=out"]
    python("-m", "lm_eval", *flags, HF_HOME=str(tmp_path / "home"), HF_HUB_OFFLINE="1")
    (logged,) = tmp_path.glob("out/*/samples_own*.jsonl")
    replies = [json.loads(line)["resps"][0][0] for line in logged.read_bytes().splitlines()]
    assert replies == [reply(model, prompt(model, question), question) for question in QUESTIONS]


def test_only_the_training_file_needs_the_named_column_of_rationales(model, questions, tmp_path, softcot, refused):
    train = write_rows(tmp_path / "train.jsonl", [{"question": "Twice 3?", "answer": "6", "memo": "Add 3 and 3."}])
    model.save_pretrained(tmp_path / "model")
    command = ["eval", tmp_path / "model", "--data", questions, "--methods", "few-shot", "--num-examples", 1]
    command += ["--max-new-tokens", 2, "--output-dir", tmp_path / "out", "--rationale-column"]
    for others in (["memo"], ["nemo", "--train-data", train]):
        assert f"no column '{others[0]}'" in refused(*command, *others)
    softcot(*command, "memo", "--train-data", train)
    assert "Add 3 and 3." in (tmp_path / "out/settings.json").read_text()


@pytest.mark.parametrize("kept", [3, 5])
def test_few_shot_with_earlier_prompts_is_kept_if_finished_and_otherwise_written_again(model, data, tmp_path, kept):
    def run():
        options = {"train_data": data, "num_examples": 1, "limit": 5, "max_new_tokens": 2}
        evaluate_model(model, "demo", out, methods=["zero-shot", "few-shot"], **options)
        return texts(out, "zero-shot"), texts(out, "few-shot")

    def stop_after(count):
        found = samples(out)  # few-shot's come first
        old = [sample | {"chains": [sample["chains"][0] | {"text": "Old."}]} for sample in found[:count] + found[5:]]
        write_rows(out / "samples.jsonl", old)

    out = tmp_path / "out"
    _, fresh = run()
    stop_after(kept)
    header = json.loads((out / "settings.json").read_text())
    del header["settings"]["verbatim_examples"]
    (out / "settings.json").write_text(json.dumps(header))
    assert run() == (["Old."] * 5, ["Old."] * 5 if kept == 5 else fresh)
    if kept < 5:  # the folder has today's prompts now, so a second stop loses nothing
        stop_after(kept)
        assert run()[1] == ["Old."] * kept + fresh[kept:]
