"""The pool of keys, recorded steps, and what must not wait for a device, on stand-ins and meta tensors."""

import warnings
from contextlib import nullcontext
from random import Random
from threading import Barrier, Thread

import gpu_stand_ins
import plain
import pytest
import torch
from plain import QUESTIONS
from tiny import stock_model
from torch.testing import assert_close
from transformers import TrainerControl, TrainerState, TrainingArguments

from engine.test_attention import CLOSE
from engine.test_engine import PROMPTS, decoded, expected, request, settings
from engine.test_fast_paths import DENSE
from softcot_hf import SoftCoTForCausalLM, tokenize_example, upstream
from softcot_hf.engine import architectures, choosing, graphs, kernels, loss, memory, open_engine, pool, prefill, spans
from softcot_hf.engine.pool import KeyPool, Run
from softcot_hf.engine.running import RunningChain
from softcot_hf.engine.states import read_chain
from softcot_hf.training import trainer
from softcot_hf.training.divergence import DivergedError, StopIfDiverged


@pytest.fixture
def replays(as_on_cuda, monkeypatch):
    """A list that grows with each replay."""
    calls, replay = [], gpu_stand_ins.Recorder.replay
    monkeypatch.setattr(gpu_stand_ins.Recorder, "replay", lambda recorder: calls.append(recorder) or replay(recorder))
    return calls


@pytest.mark.parametrize("seed", range(5))
def test_runs_keep_their_keys_and_the_pool_follows_the_tokens_in_flight(seed, monkeypatch):
    monkeypatch.setattr(pool, "_SMALL_POOL", 0)
    draw, keys, runs, sizes, written = Random(seed), KeyPool(), {}, [], 0
    for step in range(500):
        runs = {run: own for run, own in runs.items() if run.length < run.most and draw.random() < 0.99}
        runs |= {Run(draw.randrange(40, 400)): [] for _ in range(draw.randrange(3) if step < 100 or not runs else 0)}
        counts = [1 if run.length else draw.randrange(1, 40) for run in runs]
        keys.reserve(list(runs), counts)
        slots = torch.from_numpy(spans.places([run.start + run.length for run in runs], counts))
        new = torch.arange(written, written := written + len(slots)).float()
        stored, _ = keys.write(0, slots, new[:, None, None], new[:, None, None])
        for (run, own), part in zip(runs.items(), new.split(counts), strict=True):
            own += part.tolist()
            run.length = len(own)
            assert stored[run.start : run.start + run.length, 0, 0].tolist() == own and run.start + run.room < keys.size
        sizes.append((keys.size, sum(run.length + 64 for run in runs)))
    assert max(sizes)[0] <= 1.5 * max(needed for _, needed in sizes) and sizes[-1][0] < max(sizes)[0] / 4
    assert keys.resizes < 40


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2"])
def test_replayed_steps_give_the_plain_tokens_and_states_as_chains_join_and_leave(model_type, replays, monkeypatch):
    monkeypatch.setattr(pool, "_GROWTH", 6), monkeypatch.setattr(pool, "_SMALL_POOL", 0)
    model, options = stock_model(model_type), settings(do_sample=True, eos_token_id=None)
    requests = [request(model, ids, options, [n, n + 9], 6 + 7 * n, wants_states=True) for n, ids in enumerate(PROMPTS)]
    with warnings.catch_warnings(action="error"):
        found = [chains for _, chains in sorted(open_engine(model, 5).decode(requests))]
    assert [[chain.token_ids for chain in chains] for chains in found] == expected(model, requests)
    for asked, chains in zip(requests, found, strict=True):
        assert_close(chains[1].states, read_chain(model, asked.embeds(), chains[1].token_ids), **CLOSE)
    assert len(replays) > 25 and len(set(replays)) > 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("raises", "capture failed"), ("wrong", "other logits"), ("waits", "waits for the device"), ("fp32", "bf16")],
)
def test_a_step_that_cannot_be_recorded_runs_plainly_and_says_why_once(fault, reason, replays, monkeypatch):
    def record(work, device):
        if fault == "raises":
            raise RuntimeError("capture failed")
        return lambda: (-work()[0], None)

    model = stock_model("llama")
    if fault == "waits":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * float(logits.isfinite().all()))
    elif fault == "fp32":
        monkeypatch.setattr(spans, "has_flash", lambda *_: False)
    else:
        monkeypatch.setattr(graphs, "record", record)
    requests = [request(model, ids, settings(eos_token_id=None)) for ids in PROMPTS]
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{reason}") as said:
        assert [decoded(open_engine(model), requests) for _ in range(2)] == [expected(model, requests)] * 2
    assert len(said) == 1 and not replays


@pytest.mark.parametrize("fault", ["raises", "ignores the window", "ignores the lengths"])
def test_flash_attention_that_fails_its_trial_gives_way_to_padded_batches(fault, as_on_cuda, monkeypatch):
    def flash(*given):
        if fault == "raises":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        *rows, _, scale, window, used = given
        changed = ((-1, 0), used) if fault == "ignores the window" else (window, None)
        return gpu_stand_ins.flash_attention(*rows, 99, scale, *changed)

    monkeypatch.setattr(upstream, "flash_attention", flash)
    requests = [request(model := stock_model("mistral"), ids, steps=2) for ids in PROMPTS[:1]]
    with pytest.warns(UserWarning, match="padded batches, because flash attention fails"):
        assert decoded(open_engine(model), requests) == expected(model, requests)


def use_meta(monkeypatch):
    """A meta tensor has no values, so reading one raises. PyTorch's own flash attention checks its arguments there."""
    meta = torch.device("meta")
    for module in (upstream, graphs, prefill):
        monkeypatch.setattr(module, "input_device", lambda _: meta)
    for module in (architectures, kernels, loss):
        monkeypatch.setattr(module, "passes_trial", lambda *_: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no such device
    monkeypatch.setattr(spans, "flash_works", lambda *_: True)
    return meta


@pytest.fixture(params=["varlen_attn", "its operator"])
def on_meta(request, monkeypatch):
    if request.param == "its operator":
        monkeypatch.setattr(upstream, "_public_flash_attention", lambda: None)
    return use_meta(monkeypatch)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", "granitemoehybrid", "gemma3_text", "gpt2"])
def test_a_step_and_its_sampling_read_nothing_back_and_take_as_many_operations_for_any_rows(model_type, on_meta):
    model, counts = stock_model(model_type, **DENSE if "granite" in model_type else {}).to(on_meta, torch.bfloat16), []
    options = settings(do_sample=True, top_p=0.9, repetition_penalty=1.2)
    for rows in (2, 2, 2000):
        keys, runs = KeyPool(), [Run(9) for _ in range(rows)]
        keys.reserve(runs, [1] * rows)
        step = graphs.FixedStep(kernels.inference_copy(model), keys, rows + 3, 1024, on_meta)
        step.load([7] * rows, runs)
        chains = [RunningChain(0, 0, request(model, PROMPTS[0], options), False)] * rows
        with torch.inference_mode(), gpu_stand_ins.Recorder() as recorder:
            with upstream.refusing_to_wait():
                logits, states = step()
            _, chosen = choosing.choose(logits[:rows], chains)
        assert chosen.is_meta and chosen.shape == (2, rows) and states.shape == (rows + 3, 3 * 32)
        counts.append(len(recorder.calls))
    assert counts[1] == counts[2]


@pytest.mark.parametrize("tune_frame", [False, True])
def test_a_training_step_reads_nothing_back(pair, tune_frame, monkeypatch):
    model = pair(tune_frame=tune_frame)
    collated = trainer._Collator(model.tokenizer)([tokenize_example(model.tokenizer, own, "7") for own in QUESTIONS])
    use_meta(monkeypatch)
    moved = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in collated.items()}
    model.to("meta").train()(
        **trainer._rows(moved, slice(1, 4)), num_items_in_batch=torch.ones((), device="meta")
    ).loss.backward()
    assert all(weight.grad.is_meta for weight in model.method.parameters())


def test_a_copy_on_the_host_lapses_once_its_tensor_is_changed():
    upstream.keep_on_host(labels := torch.zeros(3), torch.ones(3))
    assert upstream.on_host(labels).sum() == 3 and upstream.on_host(labels.add_(2)).sum() == 6


@pytest.mark.parametrize("spoiled", [1, 2, 5])
def test_divergence_that_is_seen_only_at_the_next_log_keeps_the_same_weights(spoiled, tmp_path):
    model, watcher = torch.nn.Linear(2, 2), StopIfDiverged()
    args, state, history = TrainingArguments(str(tmp_path)), TrainerState(max_steps=99), [model.weight.detach().clone()]
    watcher.on_train_begin(args, state, TrainerControl(), model=model)
    watcher.is_free_to_ask = False  # as on a GPU
    for state.global_step in range(1, 8):
        model.weight.data += 1
        model.bias.data.fill_(torch.nan if state.global_step == spoiled else 0)
        history.append(model.weight.detach().clone())
        if state.global_step < 7:
            watcher.on_step_end(args, state, TrainerControl())
    with pytest.raises(DivergedError, match=f"at step {spoiled}:.*of step {max(spoiled - 2, 0)},"):
        watcher.on_step_end(args, state, TrainerControl(should_log=True))
    assert torch.equal(model.weight, history[max(spoiled - 2, 0)])


def test_our_calls_are_off_cudnn_and_leave_its_switch_as_it_was(pair, tiny, monkeypatch):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    coconut = SoftCoTForCausalLM.from_models(tiny("llama"), method="coconut")
    for model in (pair(), pair(method="softcot++"), coconut):
        model.gradient_checkpointing_enable()
        inputs = plain.prompts(model, QUESTIONS[:2])
        model.generate(**inputs, max_new_tokens=2), model.solve(QUESTIONS[:2], max_new_tokens=2, num_beams=2)
        model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert len(seen) > 50 and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_switch_is_put_back_by_the_last_thread_to_leave():
    meeting = Barrier(2, timeout=30)

    @spans.without_cudnn_attention()
    def outlast():
        meeting.wait(), meeting.wait()

    with spans.without_cudnn_attention():
        (thread := Thread(target=outlast)).start()
        meeting.wait()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    meeting.wait(), thread.join()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_default_batch_fills_a_gpus_free_memory(monkeypatch):
    model, sizes = stock_model("llama"), []
    requests = [request(model, PROMPTS[0], seeds=range(3000), steps=91)]
    for free in (None, 0, 2**24, 2**40):
        monkeypatch.setattr(memory, "free_gpu_bytes", lambda _, free=free: free)
        (engine := open_engine(model)).add(requests[0])
        sizes.append(len(engine.step()))
    keys = 2 * 2 * 2 * 8 * 4 * (len(PROMPTS[0]) + 91)  # of one whole chain
    assert sizes[:2] == [64, 1] and 0.5 * 2**24 < sizes[2] * keys < 0.8 * 2**24 and sizes[3] == 2048
