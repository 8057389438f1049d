import plain
import pytest
import torch
from plain import QUESTIONS, chat, prompt, prompts
from transformers import AutoModel, AutoTokenizer

WEIGHTS = {"weight": torch.linspace(-1, 1, 32 * 48).sin().view(32, 48).bfloat16(), "bias": torch.ones(32).bfloat16()}


@pytest.fixture
def command(tiny, tmp_path):
    torch.save(WEIGHTS, tmp_path / "projection.bin")
    models = ["--backbone", tiny("llama"), "--assistant", tiny("qwen2"), "--output-dir", tmp_path / "out"]
    texts = ["--instruction=Solve.", "--assistant-instruction=Help.", "--placeholder=<|endoftext|>"]
    return ["convert", tmp_path / "projection.bin", *models, *texts]


def test_plain_instructions_give_the_usual_prompts_and_the_files_weights(softcot, command, tmp_path):
    softcot(*command)
    model = AutoModel.from_pretrained(tmp_path / "out")
    assert all(torch.equal(getattr(model.projector, name), WEIGHTS[name].float()) for name in WEIGHTS)
    assert f"Solve.\n\n{QUESTIONS[0]}<|softcot_thought|>" in model.tokenizer.decode(prompt(model, QUESTIONS[0]))
    found = model.soft_thoughts(**prompts(model, QUESTIONS[:1]))[0]
    assert torch.allclose(found, plain.thoughts(model, QUESTIONS[0], 4), atol=1e-4)


@pytest.mark.parametrize("question", [QUESTIONS[2], "Is {thoughts} or {question} text? Notes:"])
def test_both_models_read_the_prompts_that_the_user_lays_out(softcot, command, tiny, tmp_path, question):
    layout = "--instruction=Use {braces}. Task: {question}\n\nNotes: <|reserved_0|>{thoughts}<|reserved_0|> Go."
    softcot(*command, layout, "--assistant-instruction=Help with: {question}.", "--assistant-reply=Notes: ")
    model = AutoModel.from_pretrained(tmp_path / "out")
    own, other = (AutoTokenizer.from_pretrained(tiny(name)) for name in ("llama", "qwen2"))
    options = {"tokenize": False, "add_generation_prompt": True}

    text = other.apply_chat_template(chat(f"Help with: {question}."), **options) + "Notes: " + "<|endoftext|>" * 4
    states = model.assistant.base_model(torch.tensor([other.encode(text)])).last_hidden_state[0, -4:]
    thoughts = states @ WEIGHTS["weight"].float().T + WEIGHTS["bias"].float()
    asked = f"Use {{braces}}. Task: {question}\n\nNotes: <|reserved_0|>HERE<|reserved_0|> Go."
    before, after = (
        model.backbone.get_input_embeddings()(torch.tensor(own.encode(part, add_special_tokens=False)))
        for part in own.apply_chat_template(chat(asked), **options).split("HERE")
    )
    found = model.prompt_embeds(**prompts(model, [question]))[0]
    assert torch.allclose(found, torch.cat([before, thoughts, after]), atol=1e-4)


class Unsafe:
    pass


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WEIGHTS | {"code": Unsafe()}, "unsafe to load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "damaged"),
        (WEIGHTS | {"embedding": torch.ones(2)}, "holds ['bias', 'embedding', 'weight']"),
        ({"weight": torch.ones(48, 32), "bias": torch.ones(48)}, "maps width 32 to 48"),
    ],
    ids=["object", "pointer", "empty", "more keys", "other models"],
)
def test_another_file_is_refused(refused, command, tmp_path, content, message):
    command[1].write_bytes(content) if isinstance(content, bytes) else torch.save(content, command[1])
    assert message in refused(*command) and not (tmp_path / "out").exists()


def test_a_model_is_never_overwritten_and_a_misplaced_mark_is_named(softcot, refused, command):
    assert "after {question}" in refused(*command, "--instruction={thoughts} {question}")
    softcot(*command)
    assert "already holds a model" in refused(*command)
