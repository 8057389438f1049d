"""What a device changes. `make gpu-check` runs these on a GPU. Everywhere else they run on the CPU.

A GPU's sums come in no fixed order and round otherwise, so nothing here asks for the same bits.
"""

import warnings
from random import Random

import plain
import pytest
import torch
from accelerate.utils.memory import clear_device_cache
from plain import QUESTIONS, prompt
from tiny import stock_model
from transformers import AutoModel, TrainerCallback

from engine.test_attention import batch, loss_and_gradient, plain_loss
from engine.test_engine import PROMPTS, decoded, drain, expected, request, settings, tokens_of
from engine.test_fast_paths import DENSE
from softcot_hf import ProjectorTrainer, ProjectorTrainingArguments, SoftCoTForCausalLM, tokenize_example, upstream
from softcot_hf.engine import graphs, open_engine
from softcot_hf.engine.loss import packed_loss
from softcot_hf.engine.states import read_chain
from softcot_hf.training.divergence import DivergedError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen3": {},
    "granitemoehybrid": DENSE | {"mamba_d_head": 128},
    "gemma3_text": {},
}


def in_bf16(model_type):
    """With weights of a usual size, so that rounding stays small."""
    shape = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
    return stock_model(model_type, **shape | FAMILIES[model_type]).to(DEVICE, torch.bfloat16)


def asking(model, ids, *given, **options):
    """A request whose prompt is words alone."""
    return request(model, [token % 96 for token in ids], *given, **options)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_fast_paths_are_taken_and_give_the_models_own_probabilities_and_states(model_type, monkeypatch):
    model, draw, recorded, record = in_bf16(model_type), Random(0), [], graphs.record
    monkeypatch.setattr(graphs, "record", lambda *given: recorded.append(1) or record(*given))
    options, wants = (
        settings(do_sample=True, top_k=0, eos_token_id=None),
        {"wants_log_probs": True, "wants_states": True},
    )
    prompts = [[5] * 9 + [draw.randrange(96) for _ in range(draw.randrange(1, 60))] for _ in range(9)]
    requests = [asking(model, ids, options, [n, n + 9], 5 + 10 * n, **wants) for n, ids in enumerate(prompts)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(slower|without CUDA graphs)")
        found = sorted(open_engine(model, 12).decode(requests))
    assert bool(recorded) == (DEVICE == "cuda")
    for asked, (_, chains) in zip(requests, found, strict=True):
        for chain in chains:
            ids = torch.tensor([asked.ids + chain.token_ids], device=DEVICE)
            scores = model(ids).logits[0, len(asked.ids) - 1 : -1].float().log_softmax(-1)
            wanted = scores.gather(1, ids[0, len(asked.ids) :, None])[:, 0].cpu()
            assert (torch.tensor(chain.log_probs) - wanted).abs().max() < 0.1
            states = read_chain(model, asked.embeds(), chain.token_ids)
            assert (chain.states - states).norm() < 0.05 * states.norm()


def test_a_kept_graph_is_replayed_after_another_models_graph_is_freed(monkeypatch):
    first, second, recorded, record = in_bf16("llama"), in_bf16("qwen3"), [], graphs.record
    monkeypatch.setattr(graphs, "record", lambda *given: recorded.append(1) or record(*given))

    def reply(model):
        return decoded(open_engine(model), [asking(model, PROMPTS[0], settings(eos_token_id=None), steps=12)])

    reply(first), reply(second)
    wanted = reply(second)
    del first
    clear_device_cache(garbage_collection=True)
    assert reply(second) == wanted and len(recorded) == 2 * (DEVICE == "cuda")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_packed_loss_has_the_plain_gradient(model_type):
    model = in_bf16(model_type)
    inputs = [part.to(DEVICE) for part in batch(model)]
    (loss, gradient), wanted = (loss_and_gradient(own, model, inputs) for own in (packed_loss, plain_loss))
    assert abs(loss - wanted[0]) < 0.02 and (gradient - wanted[1]).norm() < 0.1 * wanted[1].norm()


@pytest.mark.filterwarnings("ignore:.*without CUDA graphs")
def test_in_fp32_a_seed_gives_the_cpus_tokens_in_any_batch_whole_or_streamed():
    model = stock_model("llama")
    requests = [request(model, ids, settings(do_sample=True), [n, n + 9]) for n, ids in enumerate(PROMPTS)]
    wanted = expected(model, requests)
    assert decoded(open_engine(model.to(DEVICE)), requests) == wanted == decoded(open_engine(model, 3), requests)
    (engine := open_engine(model)).add(request(model, PROMPTS[0], settings(do_sample=True)))
    assert tokens_of(drain(engine), 0) == wanted[0][0]


@pytest.mark.parametrize("method", ["softcot", "lora"])
def test_a_model_trained_on_the_device_gives_the_same_tokens_on_a_cpu(softcot, train, tmp_path, method):
    if method == "lora":
        pytest.importorskip("peft")
    softcot(*train, "--method", method, "--dtype=float32", "--output-dir", tmp_path / "out")
    on_cpu, on_gpu = (SoftCoTForCausalLM.from_pretrained(tmp_path / "out", device_map=name) for name in ("cpu", DEVICE))
    solutions = on_gpu.solve(QUESTIONS, max_new_tokens=6)
    assert solutions == on_cpu.solve(QUESTIONS, max_new_tokens=6)
    if method == "softcot":
        assert solutions[0].chains[0].token_ids == plain.greedy(on_cpu, prompt(on_cpu, QUESTIONS[0]), QUESTIONS[0], 6)


@pytest.mark.parametrize("method", ["softcot++", "coconut"])
def test_a_resumed_run_ends_where_a_whole_one_does(softcot, train, kill_after, tmp_path, method):
    command = [*train, f"--method={method}", "--dtype=float32", "--optim=sgd", "--learning-rate=1e-6", "--max-steps=2"]
    command += ["--eval-strategy=no", "--save-steps=1", "--output-dir"]
    softcot(*command, tmp_path / "whole")
    kill_after(1)
    with pytest.raises(SystemExit):
        softcot(*command, tmp_path / "killed")
    softcot(*command, tmp_path / "killed")
    weights = (AutoModel.from_pretrained(tmp_path / name).state_dict() for name in ("whole", "killed"))
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-8)


def test_a_run_in_bf16_goes_on_in_fp32(softcot, train, kill_after, tmp_path):
    command = [*train, "--save-steps=1", "--eval-steps=2", "--output-dir", tmp_path / "out"]
    kill_after(3)
    with pytest.raises(SystemExit):
        softcot(*command, "--dtype=bfloat16")
    assert "Trained for 4 steps" in softcot(*command, "--dtype=float32")


@pytest.mark.parametrize("flags", ["--recipe=grpo --dtype=bfloat16", "--quantization=int8"])
def test_grpo_trains_on_the_device_and_int8_beside_it(softcot, guess_command, tmp_path, flags):
    command = [*guess_command, tmp_path / "out", "--recipe=gold", "--max-steps=1", "--instruction=Solve."]
    assert "Trained for 1 steps" in softcot(*command, *flags.split())


def test_a_run_that_diverges_between_logs_stops_with_the_last_good_weights(pair, tmp_path):
    model, history = pair(), []

    class Spoil(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            history.append(model.projector.bias.detach().clone())
            if len(history) == 4:
                model.projector.bias.data[0] = torch.nan

    args = ProjectorTrainingArguments(str(tmp_path), max_steps=9, logging_steps=7, save_steps=7, eval_strategy="no")
    examples = [tokenize_example(model.tokenizer, question, "7") for question in QUESTIONS] * 15
    with pytest.raises(DivergedError, match=r"at step 4.*weights of step 2"):
        ProjectorTrainer(model, args, train_dataset=examples, callbacks=[Spoil()]).train()
    assert torch.equal(model.projector.bias, history[1]) and not list(tmp_path.glob("checkpoint-*"))


def test_generate_leaves_pytorchs_switches_as_they_were(pair):
    model = pair(device_map=DEVICE, dtype="bfloat16")
    model.generate(**plain.prompts(model, QUESTIONS).to(DEVICE), max_new_tokens=3)
    assert torch.backends.cuda.cudnn_sdp_enabled() and upstream.input_device(model.backbone).type == DEVICE
