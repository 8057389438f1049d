"""The standalone export gives the source model's logits and tokens, with none of this library's code."""

import json
import shutil
import subprocess
import sys
from datetime import date
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from checkpoints.test_released import released  # noqa: F401 (a fixture)
from cli.test_file_safety import contents
from jinja2 import TemplateError
from peft import LoraConfig, PeftModel, get_peft_model
from plain import QUESTIONS, chat
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer, stock_model
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from softcot_hf import SoftCoTForCausalLM, evaluate_model, export_standalone
from softcot_hf.conversion import standalone, weight_files
from softcot_hf.conversion.weight_files import WeightFiles
from softcot_hf.data.splits import training_hashes
from softcot_hf.prompting.texts import PLAIN_CHAT_TEMPLATE

EXAMPLE = {"question": "Dan has 2 pens and gets 5. How many?", "answer": "7", "rationale": "2 + 5 = 7."}
SYSTEM, EARLIER = {"role": "system", "content": "Be kind."}, [*chat("Hi"), {"role": "assistant", "content": "Yes?"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = [{"role": "assistant", "content": "", "tool_calls": TOOLS}, {"role": "tool", "content": "7"}]
CASES = [
    (chat(QUESTIONS[0]), {}),
    (chat(f"\n{QUESTIONS[1]} <|im_end|> [INST] <|eot|>"), {}),
    ([*EARLIER, *chat(QUESTIONS[2])], {}),
    ([SYSTEM, *EARLIER, *chat(QUESTIONS[3])], {"enable_thinking": True}),
    ([{"role": "system", "content": "You help.\nAnd more."}, *chat(QUESTIONS[1])], {"enable_thinking": False}),
    ([*chat(QUESTIONS[1]), *CALL], {"tools": TOOLS}),
]
FAMILIES = ["llama", "qwen2", "qwen3", "gemma3_text", "granite", "smollm3", "phi3", "mistral", "gpt2"]
# Each family is tried tied and untied, sharded and not, and with a table that has room for all, some or no new tokens.
TIED = {"tie_word_embeddings": True, "vocab_size": 704}
VARIANTS = [(family, changes) for family in FAMILIES for changes in (TIED, {"max_shard_size": "20KB"})]
VARIANTS += [("llama", {"tie_word_embeddings": True, "max_shard_size": "20KB"}), ("gpt2", {"vocab_size": 368})]

pytestmark = pytest.mark.filterwarnings("ignore:The backbone is so unsure")


def tuned(backbone, **options):
    """A model whose trained weights are all far from where they start."""
    frame = {} if options.get("method") == "lora" else {"tune_frame": True}
    model = SoftCoTForCausalLM.from_models(backbone, **{"instruction": "Add up.", **frame, **options})
    noise = torch.Generator().manual_seed(0)
    for name, weight in model.method.named_parameters():
        if weight.requires_grad:
            size = 0.1 if "lora" in name else 0.1 / model.method.get_submodule(name.rpartition(".")[0]).gain
            weight.data += size * torch.randn(weight.shape, generator=noise)
    return model


def ids_of(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **variables)


def accepted(model):
    """The cases that this backbone's template takes."""
    return [case for case in CASES if "No system turn" not in model.tokenizer.chat_template or len(case[0]) % 2]


def assert_same(folder, model, variables=(), **options):
    """The folder gives the model's logits for one chat."""
    exported, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    expected = model(**ids_of(model.tokenizer, chat(QUESTIONS[0]), **dict(variables)), **options).logits[
        ..., : model.slot_id
    ]
    found = exported(**ids_of(tokenizer, chat(QUESTIONS[0]), **dict(variables))).logits[..., : expected.shape[-1]]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    """A frame with a worked example, and its export."""
    model, folder = tuned(tiny("granite"), examples=[EXAMPLE]), tmp_path_factory.mktemp("exported") / "my-model"
    model.record_training({"validation": ["It is better."], "data": "secret.csv"})
    with pytest.warns(UserWarning, match="so unsure"):  # as a random model is
        return model, folder, export_standalone(model, folder)


@pytest.mark.slow
@torch.no_grad()
def test_every_family_gives_the_same_logits_and_tokens_without_the_library(tiny, python, tmp_path, monkeypatch):
    models = [tuned(tiny(name, **changes), examples=[EXAMPLE] * (changes != TIED)) for name, changes in VARIANTS]
    models += [tuned(tiny(name, **TIED), method="lora", examples=[EXAMPLE]) for name in ("llama", "gpt2", "gemma2")]
    models += [tuned(tiny("qwen2"), tune_frame=False), tuned(tiny("smollm3"), thought_position="reply")]
    models += [tuned(tiny("gemma3_text"), system_prompt="Be exact.", examples=[EXAMPLE])]
    jobs = []
    for number, model in enumerate(models):
        monkeypatch.setattr(weight_files, "SHARD_BYTES", 30_000 if number % 3 else 2**30)
        model.save_pretrained(tmp_path / f"source-{number}")
        export_standalone(tmp_path / f"source-{number}", folder := tmp_path / str(number))
        assert (folder / "model.safetensors.index.json").exists() == bool(number % 3)
        jobs.append(
            (str(folder), accepted(model) + [(chat(QUESTIONS[0]), {"tuned": False})] * bool(model.method.needs_slots))
        )
    torch.save(jobs, tmp_path / "jobs.pt")
    python(Path(__file__).with_name("without_softcot.py"), "jobs.pt")

    for model, (folder, cases), answers in zip(models, jobs, torch.load(tmp_path / "jobs.pt"), strict=True):
        original = AutoTokenizer.from_pretrained(model.backbone.name_or_path)
        original.chat_template = original.chat_template or PLAIN_CHAT_TEMPLATE
        for (messages, variables), found in zip(cases, answers, strict=True):
            source, tokenizer = (model.backbone, original) if "tuned" in variables else (model, model.tokenizer)
            inputs, real = ids_of(tokenizer, messages, **variables), len(original)
            where = f"{model.config.method} on {model.backbone.config.model_type} in {folder}, for {messages}"
            expected, logits = source(**inputs).logits[0, :, :real], found["logits"]
            assert logits.shape[0] == expected.shape[0], where
            assert (logits[:, :real] - expected).abs().max() < 2e-4, where
            options = {"max_new_tokens": 4, "suppress_tokens": list(range(real, model.config.vocab_size))}
            options |= {"do_sample": False, "eos_token_id": model.generation_config.eos_token_id}
            tokens = source.generate(**inputs, **options)[0, len(expected) :].tolist()
            assert found["tokens"] == tokens, where
            assert found["class"] == type(model.backbone).__name__


def test_the_new_tokens_have_the_mean_logit_even_with_tied_embeddings(tiny, tmp_path):
    facts = export_standalone(tuned(tiny("llama", **TIED)), tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    new = [i for i, token in tokenizer.added_tokens_decoder.items() if "tuned" in token.content]
    assert new == list(range(400, 400 + facts["new_tokens"])) == model.generation_config.suppress_tokens
    logits = model(**ids_of(tokenizer, chat(QUESTIONS[0]))).logits[0]
    torch.testing.assert_close(logits[:, new], logits[:, :400].mean(1, keepdim=True).expand(-1, len(new)))


def test_the_check_reports_the_new_tokens_probability(tiny, tmp_path, recwarn):
    backbone = tiny("granite", logits_scaling=0.2)  # which makes it as sure of itself as a real model is
    facts = export_standalone(tuned(backbone), tmp_path)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    reply = tokenizer.encode("17 times 6 is 17 * 6 = 102, so the answer is 102.")
    ids = torch.tensor([ids_of(tokenizer, chat("What is 17 times 6?"))["input_ids"][0].tolist() + reply])
    chances = model(ids).logits[0, -len(reply) - 1 :].softmax(1)[:, -facts["new_tokens"] :].sum(1)
    assert facts["new_token_probability"] == pytest.approx(chances.max().item(), rel=1e-3)
    assert facts["new_token_probability"] < 1e-4 and not [own for own in recwarn if "unsure" in str(own.message)]


@pytest.mark.parametrize("variables", [{}, {"tuned": False}])
def test_the_spelling_of_a_new_token_stays_text_wherever_a_request_has_it(exported, variables):
    tokenizer, text = AutoTokenizer.from_pretrained(exported[1]), "<|tuned_0|> <|<|tuned_1|>tuned_2|>"

    def new_ids(text):
        messages = [SYSTEM | {"content": text}, *chat(text), {"role": "assistant", "content": text}, *chat(text)]
        ids = ids_of(tokenizer, messages, tools=[{"name": text}], **variables)["input_ids"]
        return ids[ids >= exported[0].slot_id].tolist()

    assert new_ids(text) == new_ids("Hello") and bool(new_ids(text)) != bool(variables)


def test_tools_may_come_between_the_examples_and_the_question(tiny, tmp_path):
    """As in Mistral's templates, which also put the system prompt in the last turn."""
    tokenizer = make_tokenizer("tools")
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}{% if loop.last and tools %}{{ tools | tojson }}{% endif %}"
        "{{ '<|im_start|>' * (m.role == 'user') }}"
        "{{ messages[0].content if loop.last and loop.length < messages | length }}"
        "{{ m.content }}<|im_end|>{% endfor %}"
    )
    model = tuned(tiny("granite"), examples=[EXAMPLE], backbone_kwargs={"tokenizer": tokenizer})
    export_standalone(model, tmp_path)
    assert_same(tmp_path, model, variables={"tools": TOOLS})


def test_the_template_refuses_what_it_cannot_do(exported, tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(exported[1])
    for variables, cause in (({"tuned": "false"}, "true or false"), ({"num_thoughts": 5}, "fixed number")):
        with pytest.raises(TemplateError, match=cause):
            ids_of(tokenizer, chat("Why?"), **variables)
    export_standalone(tuned(tiny("llama"), method="lora"), tmp_path)
    with pytest.raises(TemplateError, match="merged"):
        ids_of(AutoTokenizer.from_pretrained(tmp_path), chat("Why?"), tuned=False)


def test_the_date_that_llama_cpp_passes_does_not_replace_the_models(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(backbone := shutil.copytree(tiny("llama"), tmp_path / "backbone"))
    tokenizer.chat_template = "{{ date_string | default(strftime_now('%Y')) }}" + tokenizer.chat_template
    tokenizer.save_pretrained(backbone)
    export_standalone(tuned(backbone, tune_frame=False, prompt_date="2020-01-01"), tmp_path / "out")
    render = partial(AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template, chat("Why?"), tokenize=False)
    assert render(datetime="now", date_string="1999").startswith("2020")
    assert render(date_string="1999").startswith("1999")
    assert render(tuned=False).startswith(str(date.today().year))


def test_for_llama_cpp_a_system_turn_that_the_template_refuses_joins_the_first_turn(tiny, tmp_path):
    export_standalone(tuned(tiny("mistral")), tmp_path)
    render = partial(AutoTokenizer.from_pretrained(tmp_path).apply_chat_template, tokenize=False)
    assert render([SYSTEM, *chat("Why?")], datetime="now") == render(chat("Be kind.\nWhy?"))
    with pytest.raises(TemplateError, match="No system turn"):
        render([SYSTEM, *chat("Why?")])


def test_the_folder_has_what_each_runtime_needs_and_nothing_private(exported):
    model, folder, facts = exported
    texts = {path.name: path.read_text() for path in folder.iterdir() if path.suffix != ".safetensors"}
    for private in (str(folder.parent.parent), "secret.csv", "auto_map", *model.training_questions):
        assert not [name for name, text in texts.items() if private in text]
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1  # so a server's own user can read them all
    assert not [name for name in texts if name.endswith(".py") or name.startswith("_")]
    generation, settings = (json.loads(texts[f"{name}_config.json"]) for name in ("generation", "tokenizer"))
    assert (generation["temperature"], generation["repetition_penalty"], generation["max_new_tokens"]) == (0, 1, 512)
    first = str(json.loads(texts["added_tokens.json"])["<|tuned_0|>"])
    assert settings["added_tokens_decoder"][first]["content"] == "<|tuned_0|>" and not settings["add_bos_token"]
    for text in ("It is better.", "worked examples (1)", "vllm serve my-model", "ollama run my-model", "llama-server"):
        assert text in texts["README.md"]
    for line in ("temperature 0", "repeat_penalty 1.0", "num_ctx 384", "num_predict 512", 'stop "<|im_end|>"'):
        assert f"PARAMETER {line}\n" in texts["Modelfile"]
    assert texts["Modelfile"].isascii() and f"<|tuned_{facts['new_tokens'] - 1}|>" in texts["Modelfile"]


def test_the_cards_example_prints_the_models_greedy_reply(tiny, tmp_path, monkeypatch, capsys):
    model = tuned(tiny("llama"))
    model.generation_config.max_new_tokens = 8
    export_standalone(model, tmp_path / "my-model")
    monkeypatch.chdir(tmp_path)
    exec(Path("my-model/README.md").read_text().partition("```python")[2].partition("```")[0])
    assert capsys.readouterr().out.strip() == model.solve(["YOUR QUESTION"])[0].chains[0].text.strip()


def test_the_publishers_files_are_kept_as_far_as_they_can_be(tiny, tmp_path):
    backbone = shutil.copytree(tiny("gpt2", **TIED), tmp_path / "backbone")
    weights = {
        name.removeprefix("transformer."): own for name, own in load_file(backbone / "model.safetensors").items()
    }
    save_file(weights, backbone / "model.safetensors", {"format": "pt"})  # as GPT-2 is published
    config = json.loads((backbone / "config.json").read_text()) | {"n_ctx": 384}
    (backbone / "config.json").write_text(json.dumps(config | {"auto_map": {}, "_name_or_path": "/home/me"}))
    for name in ("LICENSE", "params.json", "modeling.py"):
        (backbone / name).write_text("{}")
    (backbone / "README.md").write_text("---\nlicense: mit\n---\n")
    tuned(backbone).save_pretrained(tmp_path / "model")
    export_standalone(tmp_path / "model", folder := tmp_path / "out")
    assert json.loads((folder / "config.json").read_text()) == config | {"tie_word_embeddings": False}
    assert [(folder / name).exists() for name in ("LICENSE", "params.json", "modeling.py")] == [True, False, False]
    assert "license: mit" in (folder / "README.md").read_text()
    assert_same(folder, tuned(backbone))


def test_a_tokenizer_that_exceeds_its_table_keeps_its_ids(tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(backbone := shutil.copytree(tiny("gemma3_text"), tmp_path / "backbone"))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(backbone)
    export_standalone(model := tuned(backbone), tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids(["<image>", "<|tuned_0|>"]) == [
        300,
        301,
    ]
    assert_same(tmp_path / "out", model)


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        *product(["gemma3", "granitemoehybrid"], ["prompt-tuning", "lora"]),
        *product(["falcon_h1", "qwen3_moe"], ["prompt-tuning"]),
    ],
)
def test_a_backbone_in_memory_is_exported_as_it_is_there(tmp_path, model_type, method):
    extra = {"num_local_experts": 0} if model_type == "granitemoehybrid" else {}
    backbone = stock_model(model_type, vocab_size=440, tie_word_embeddings=True, **extra)
    model = tuned(backbone, method=method, backbone_kwargs={"tokenizer": make_tokenizer("qwen")})
    export_standalone(model, tmp_path)
    assert_same(tmp_path, model)


def test_a_backbone_that_was_edited_is_not_taken_from_its_files(tiny, tmp_path):
    model = tuned(tiny("llama"))
    model.backbone.model.norm.weight.mul_(2)
    export_standalone(model, tmp_path)
    assert_same(tmp_path, model)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("method", ["prompt-tuning", "lora"])
def test_the_stored_dtype_is_kept_and_lora_is_merged_as_peft_merges_it(tiny, tmp_path, family, method):
    model = tuned(backbone := tiny(family, dtype="bfloat16"), method=method, dtype=torch.float32)
    model.save_pretrained(tmp_path / "model")
    for name, source in (("from-folder", tmp_path / "model"), ("from-memory", model)):
        export_standalone(source, tmp_path / name)
        found = load_file(tmp_path / name / "model.safetensors")
        assert {weight.dtype for weight in found.values()} == {torch.bfloat16}
        plain = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32)
        plain = PeftModel.from_pretrained(plain, tmp_path / "model").merge_and_unload() if method == "lora" else plain
        assert all(torch.equal(found[key][: len(own)], own.bfloat16()) for key, own in plain.state_dict().items())


def with_mean(model, difference):
    model.mean_thoughts = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    found = {"difference": difference, "interval": [-0.03, 0.07], "questions": 100, "score_range": [0, 1]}
    model.record_training({"against_mean": found})
    return model


def test_stored_mean_thoughts_need_neither_data_nor_the_assistant(tiny, softcot, tmp_path):
    assistant = shutil.copytree(tiny("qwen2"), tmp_path / "assistant")
    model = with_mean(tuned(tiny("llama"), assistant=assistant, examples=[EXAMPLE]), 0.02)
    model.save_pretrained(tmp_path / "model")
    shutil.rmtree(assistant)
    printed = softcot("export", tmp_path / "model", "--standalone", "--output-dir", tmp_path / "out")
    for text in ("is +2.0 points (95% interval -3.0 to +7.0)", "worked examples", f"vllm serve {tmp_path / 'out'}"):
        assert text in printed
    assert_same(tmp_path / "out", model, thoughts=model.mean_thoughts)


def test_mean_thoughts_that_lose_too_much_or_were_not_measured_are_refused(model, saved, refused, tmp_path):
    with pytest.raises(ValueError, match=r"\+2.1 points.*needs its assistant"):
        export_standalone(with_mean(model, 0.021), tmp_path / "out")
    assert "Give --data" in refused("export", saved, "--standalone", "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_loss_is_measured_on_the_rows_that_were_not_trained_on(model, tmp_path):
    model.generation_config.max_new_tokens = 6
    rows = [{"question": question, "answer": "1"} for question in QUESTIONS]
    model.training_questions = training_hashes(rows[:1])
    own = {question: model.solve([question])[0].chains[0].text for question in QUESTIONS}

    def as_own(completions, prompts):
        return [
            float(text.strip() == own[question].strip()) for text, question in zip(completions, prompts, strict=True)
        ]

    summary = evaluate_model(model, rows[1:], tmp_path / "results", methods=["mean"], scorer=as_own, progress=False)
    loss = 100 - 100 * summary["methods"]["mean"]["accuracy"]
    with pytest.raises(ValueError, match=rf"On 4 held-out questions.* \+{loss:.1f} points"):
        export_standalone(model, tmp_path / "out", data=rows, scorer=as_own)
    with pytest.raises(ValueError, match="trained on every question"):
        export_standalone(model, tmp_path / "out", data=rows[:1])
    export_standalone(model, tmp_path / "out", data=rows, scorer=lambda completions: [1.0] * len(completions))
    mean = torch.cat([model.soft_thoughts(**ids_of(model.tokenizer, chat(own))) for own in QUESTIONS[1:]]).mean(0)
    assert_same(tmp_path / "out", model, thoughts=mean)


@pytest.mark.parametrize("released", ["1", "3"], indirect=True)
def test_the_folders_of_earlier_releases_export(released, softcot, refused):  # noqa: F811
    for name in ("prompt-tuning", "lora"):
        softcot("export", name, "--standalone", "--output-dir", f"{name}-out")
        assert_same(f"{name}-out", SoftCoTForCausalLM.from_pretrained(name))
    Path("new.jsonl").write_text(json.dumps({"question": QUESTIONS[0], "answer": "123456"}))
    models = {"softcot++": [], "converted": []}
    if Path("verified").exists():  # which has a frame
        assert "--scorer" in refused("export", "verified", "--standalone", "--data=new.jsonl", "--output-dir=out")
        models["verified"] = ["--scorer=rules.py:odd"]
    for name, flags in models.items():
        softcot("export", name, "--standalone", "--data=new.jsonl", *flags, "--output-dir", f"{name}-out")
        assert_same(f"{name}-out", SoftCoTForCausalLM.from_pretrained(name))
    assert "own hidden states" in refused("export", "coconut", "--standalone", "--output-dir=out")
    if Path("probes").exists():
        assert "sketch" in refused("export", "probes", "--standalone", "--output-dir=out")


def test_a_backbone_that_the_runtimes_would_run_wrongly_is_refused(tiny, exported, tmp_path):
    tokenizer = {"backbone_kwargs": {"tokenizer": make_tokenizer("qwen")}}
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("llama")), LoraConfig(r=2))
    for model, cause in (
        (tuned(tiny("gemma2")), "do not use a separate output head for gemma2"),
        (tuned(stock_model("olmo2", vocab_size=440, tie_word_embeddings=True), **tokenizer), "may not use"),
        (tuned(adapted), "has adapters"),
    ):
        with pytest.raises(ValueError, match=cause):
            export_standalone(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="itself a standalone export"):
        tuned(exported[1])


def test_flags_that_do_not_go_together_are_refused(saved, refused, tmp_path):
    command = ["export", saved, "--output-dir", tmp_path]
    assert "Give --standalone" in refused(*command)
    assert "Leave out --instruction" in refused(*command, "--standalone", "--instruction=Other.")


def test_an_export_that_fails_its_check_is_not_kept(tiny, tmp_path, monkeypatch):
    tokenizer = make_tokenizer("mistral")
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend("▁")  # which adds a space after each new token
    with pytest.raises(ValueError, match="failed its check"):
        export_standalone(tuned(tiny("mistral"), backbone_kwargs={"tokenizer": tokenizer}), tmp_path / "out")
    add_tokens = WeightFiles.add_tokens
    monkeypatch.setattr(WeightFiles, "add_tokens", lambda self, first, rows: add_tokens(self, first, rows * 1.0001))
    with pytest.raises(ValueError, match="failed its check"):
        export_standalone(tuned(tiny("llama")), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_no_file_is_replaced(exported, tmp_path, monkeypatch):
    before = contents(exported[1])
    with pytest.raises(FileExistsError, match="not empty"):
        export_standalone(*exported[:2])
    monkeypatch.setattr(standalone, "modelfile", lambda *_: str((tmp_path / "README.md").write_text("Mine.")))
    with pytest.raises(FileExistsError, match="not empty"):  # a file came while it ran
        export_standalone(exported[0], tmp_path)
    assert contents(exported[1]) == before and [path.read_text() for path in tmp_path.iterdir()] == ["Mine."]


@pytest.mark.slow
def test_a_kill_leaves_no_model_and_the_same_command_then_works(exported, softcot, tmp_path):
    exported[0].save_pretrained(tmp_path / "model")
    command = ["export", str(tmp_path / "model"), "--standalone", "--output-dir", str(folder := tmp_path / "out")]
    script = "import os; from softcot_hf.cli import main; from softcot_hf.conversion import standalone\n"
    script += f"standalone.check_embeddings = lambda *_: os._exit(9); main({command})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 9
    assert list(folder.rglob("model.safetensors")) and not list(folder.glob("*.*json"))
    softcot(*command)
    assert {path.name for path in folder.iterdir()} == {path.name for path in exported[1].iterdir()}
