"""The pool of keys, recorded steps, and what must not wait for a device, on stand-ins and meta tensors."""

import gc
import warnings
import weakref
from contextlib import contextmanager, nullcontext
from random import Random
from threading import Barrier, Thread

import gpu_stand_ins
import plain
import pytest
import torch
from plain import QUESTIONS
from tiny import stock_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerControl, TrainerState, TrainingArguments

from engine.test_architectures import PACKED
from engine.test_attention import CLOSE, batch
from engine.test_engine import PROMPTS, decoded, drain, expected, request, settings
from engine.test_fast_paths import DENSE
from softcot_hf import SoftCoTForCausalLM, tokenize_example, upstream
from softcot_hf.engine import architectures, choosing, graphs, kernels, loss, memory, open_engine, pool, prefill, spans
from softcot_hf.engine.pool import KeyPool, Region
from softcot_hf.engine.running import RunningChain
from softcot_hf.engine.states import read_chain
from softcot_hf.evaluation.model_loading import Loading
from softcot_hf.methods import softcot
from softcot_hf.training import trainer
from softcot_hf.training.divergence import DivergedError, StopIfDiverged


@pytest.fixture
def replays(as_on_cuda, monkeypatch):
    """A list that grows with each replay."""
    calls, replay = [], gpu_stand_ins.Recorder.replay
    monkeypatch.setattr(gpu_stand_ins.Recorder, "replay", lambda recorder: calls.append(recorder) or replay(recorder))
    return calls


@pytest.fixture
def recordings(as_on_cuda, monkeypatch):
    """A list that gains a weak reference to each step that is recorded."""
    steps, record = [], graphs.record
    monkeypatch.setattr(graphs, "record", lambda step, device: steps.append(weakref.ref(step)) or record(step, device))
    monkeypatch.setattr("softcot_hf.engine.continuous.look_up_draft", lambda _: [])  # as in bf16
    return steps


def endless(model, ids=PROMPTS[0], steps=8):
    return [request(model, ids, settings(eos_token_id=None), steps=steps)]


@pytest.mark.parametrize("seed", range(5))
def test_regions_keep_their_keys_and_the_pool_follows_the_tokens_in_flight(seed):
    draw, keys, regions, sizes, written = Random(seed), KeyPool(), {}, [], 0
    for step in range(500):
        regions = {
            region: own for region, own in regions.items() if region.length < region.most and draw.random() < 0.99
        }
        regions |= {
            Region(draw.randrange(40, 400)): [] for _ in range(draw.randrange(3) if step < 100 or not regions else 0)
        }
        counts = [1 if region.length else draw.randrange(1, 40) for region in regions]
        keys.reserve(list(regions), counts)
        slots = torch.from_numpy(spans.places([region.start + region.length for region in regions], counts))
        new = torch.arange(written, written := written + len(slots)).float()
        stored, _ = keys.write(0, slots, new[:, None, None], new[:, None, None])
        for (region, own), part in zip(regions.items(), new.split(counts), strict=True):
            own += part.tolist()
            region.length = len(own)
            assert (
                stored[region.start : region.start + region.length, 0, 0].tolist() == own
                and region.start + region.room < keys.size
            )
        sizes.append((keys.size, sum(region.length + 64 for region in regions)))
    assert max(sizes)[0] <= 1.5 * max(needed for _, needed in sizes) and sizes[-1][0] < max(sizes)[0] / 4
    assert keys.resizes < 40


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2"])
def test_replayed_steps_give_the_plain_tokens_and_states_as_chains_join_and_leave(model_type, replays, monkeypatch):
    monkeypatch.setattr(pool, "GROWTH", 6), monkeypatch.setattr(graphs, "_SMALL_POOL", 0)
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
    [("raises", "capture failed"), ("wrong", "other logits"), ("waits", "wait for the device"), ("fp32", "bf16")],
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [None, "old inputs", "old lengths", "no positions", "scale"])
def test_a_recording_is_checked_on_other_inputs_than_it_was_made_with(fault, dtype, as_on_cuda, monkeypatch):
    def record(step, device):
        inputs, replay = step.inputs.clone(), gpu_stand_ins.record(step, device)
        rows = slice(2 if fault == "old lengths" else 0, None)
        return lambda: (step.inputs[rows].copy_(inputs[rows]), replay())[1]

    def without_positions(_, args, kwargs):
        is_fixed = isinstance(kwargs.get("packing"), graphs.FixedStep)
        return (args, kwargs | {"position_ids": 0 * kwargs["position_ids"]}) if is_fixed else None

    model, attend = stock_model("llama").to(dtype), graphs.FixedStep.attend
    if fault == "no positions":
        model.model.register_forward_pre_hook(without_positions, with_kwargs=True)
    elif fault == "scale":
        monkeypatch.setattr(graphs.FixedStep, "attend", lambda *given: attend(*given[:5], 1.41 * given[5], given[6]))
    elif fault:
        monkeypatch.setattr(graphs, "record", record)
    caught = pytest.warns(UserWarning, match="without CUDA graphs.*other logits")
    with caught if fault else warnings.catch_warnings(action="error"):
        decoded(open_engine(model), [*endless(model), *endless(model, PROMPTS[1])])


def test_a_lone_request_records_once_and_later_ones_not_at_all(recordings):
    model = stock_model("llama")
    (engine := open_engine(model)).add(endless(model, steps=150)[0])
    drain(engine)
    for own, requests in [(engine, endless(model, PROMPTS[1])), (open_engine(model), endless(model, PROMPTS[4] * 9))]:
        assert decoded(own, requests) == expected(model, requests)
    assert len(recordings) == 1


def test_a_seeded_run_is_exactly_the_same_whether_or_not_it_finds_recordings(recordings):
    model, options = stock_model("llama"), settings(do_sample=True, eos_token_id=None)
    requests = [request(model, ids, options, wants_log_probs=True) for ids in PROMPTS[:2]]
    first, second = (list(open_engine(model).decode(requests)) for _ in range(2))
    assert first == second and len(first[0][1][0].log_probs) == 8 and len(recordings) == 1


@pytest.mark.parametrize(("change", "count"), [("in place", 1), ("moved", 2), ("hook", 2), ("adapter", 2)])
def test_a_kept_recording_never_gives_the_old_weights_tokens(change, count, recordings):
    model = stock_model("llama")
    if change == "adapter":
        peft = pytest.importorskip("peft")
        model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)
    layer, requests = model.model.layers[0].self_attn.v_proj, endless(model)
    before = decoded(open_engine(model), requests)
    {
        "in place": lambda: layer.weight.data.neg_(),
        "moved": lambda: setattr(layer.weight, "data", -layer.weight),
        "hook": lambda: layer.register_forward_hook(lambda *given: -given[2]),
        "adapter": lambda: layer.set_scale("default", 30),
    }[change]()
    assert decoded(open_engine(model), requests) == expected(model, requests) != before and len(recordings) == count


@pytest.mark.parametrize("small_pool", [4096, 8])
def test_only_a_small_pool_is_kept_and_only_while_its_model_lives(small_pool, recordings, monkeypatch):
    monkeypatch.setattr(graphs, "_SMALL_POOL", small_pool)
    model = stock_model("llama")
    decoded(engine := open_engine(model), endless(model))
    assert (recordings[0]() is not None) == (small_pool == 4096)
    del model, engine
    gc.collect()
    assert recordings[0]() is None


def test_two_engines_at_once_never_share_a_kept_pool(recordings):
    model = stock_model("llama")
    decoded(open_engine(model), endless(model))
    requests, engines = [endless(model, ids)[0] for ids in PROMPTS[1:3]], [open_engine(model) for _ in range(2)]
    for engine, one in zip(engines, requests, strict=True):
        engine.add(one)
    steps = [[engine.step()[0].token_ids[0] for engine in engines] for _ in range(8)]
    assert [[list(tokens)] for tokens in zip(*steps, strict=True)] == expected(model, requests)


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_has_a_cublas_workspace_of_its_own_and_no_garbage_collection(fails, monkeypatch):
    calls = []

    @contextmanager
    def capture(*_, **__):
        calls.append("begin")
        assert not gc.isenabled()
        try:
            yield
        finally:
            calls.append("end")

    for name in ("CUDAGraph", "Stream", "current_stream", "device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: nullcontext())
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: calls.append("clear"), raising=False)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        graphs.record(lambda: 1 / (not fails), torch.device("meta"))
    assert calls == ["clear", "begin", "end", "clear"] and gc.isenabled()


@pytest.mark.parametrize("model_type", PACKED)
def test_dense_models_are_recorded_and_experts_are_refused_before_a_capture(model_type, recordings):
    model, has_experts = stock_model(model_type), "moe" in model_type or model_type == "mixtral"
    caught = pytest.warns(UserWarning, match="without CUDA graphs.*wait for the device")
    with caught if has_experts else warnings.catch_warnings(action="error"):
        assert decoded(open_engine(model), endless(model, steps=5)) == expected(model, endless(model, steps=5))
    assert len(recordings) == (not has_experts)


@pytest.mark.parametrize("bits", [4, 8])
def test_4bit_layers_are_recorded_and_8bit_ones_are_not(bits, recordings, tmp_path):
    pytest.importorskip("bitsandbytes")
    stock_model("llama", hidden_size=64, head_dim=16).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    with warnings.catch_warnings(record=True) as said:
        decoded(open_engine(model), endless(model))
    assert len(recordings) == (bits == 4), [str(warning.message) for warning in said]


@pytest.mark.parametrize(
    "work",
    [
        *(torch.Tensor.item, torch.nonzero, lambda x: x.equal(x)),
        *(lambda x: x.to("meta"), lambda x: x.index_put_((x > 0,), x), lambda x: x + torch.tensor([1.0])),
    ],
)
def test_an_operator_that_reads_from_a_device_or_copies_to_one_is_refused(work):
    value = torch.ones(1)
    with pytest.raises(RuntimeError, match="for the device"), upstream.only_recordable_operators():
        work(value)


def test_the_recorded_step_is_off_cudnn_and_autocast(recordings, monkeypatch):
    seen, attend = [], graphs.FixedStep.attend

    def watched(*given):
        seen.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.is_autocast_enabled("cpu")))
        return attend(*given)

    monkeypatch.setattr(graphs.FixedStep, "attend", watched)
    with torch.autocast("cpu"):
        decoded(open_engine(model := stock_model("llama").bfloat16()), endless(model))
    assert set(seen) == {(False, False)}


@pytest.mark.parametrize("window", [None, 4])
def test_a_long_padded_row_has_one_mask_for_all_its_heads(window, monkeypatch):
    monkeypatch.setattr(spans, "_MOST_GROUPED_QUERIES", 8)
    q, (keys, values) = torch.randn(20, 6, 8), torch.randn(2, 20, 2, 8)
    layout, starts = spans.Spans([20], [0], [20]), torch.tensor([0, 20], dtype=torch.int32)
    wanted = gpu_stand_ins._row_by_row(q, keys, values, starts, starts, 20, 20, 0.3, ((window or 0) - 1, 0), None)
    assert_close(layout.attend_padded(q, keys, values, 0.3, window), wanted, **CLOSE)
    assert layout._padded_batches(q.device, q.dtype, 3, window)[0][0][2].shape == (1, 1, 20, 20)


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_4bit_computes_in_bf16_only_on_a_card_that_has_it(native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    options = Loading(quantization="4bit", device_map="cuda")._options()
    assert options["backbone_kwargs"]["quantization_config"].bnb_4bit_compute_dtype == dtype


@pytest.mark.parametrize("fault", ["raises", "ignores the window", "ignores the lengths", "ignores the scale"])
def test_flash_attention_that_fails_its_trial_gives_way_to_padded_batches(fault, as_on_cuda, monkeypatch):
    def flash(*rows, **options):
        if fault == "raises":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        wrong = {
            "ignores the window": {"window_size_left": -1},
            "ignores the lengths": {"seqused_k": None},
            "ignores the scale": {"scale": rows[0].shape[-1] ** -0.5},
        }
        return gpu_stand_ins.flash_attention(*rows[:-1], 99, **options | wrong[fault])

    monkeypatch.setattr(upstream, "flash_attention", flash)
    requests = [request(model := stock_model("mistral"), ids, steps=2) for ids in PROMPTS[:1]]
    with pytest.warns(UserWarning, match="padded batches, because flash attention fails"):
        assert decoded(open_engine(model), requests) == expected(model, requests)


def use_meta(monkeypatch):
    """A meta tensor has no values, so reading one raises. PyTorch's own flash attention checks its arguments there."""
    meta = torch.device("meta")
    for module in (upstream, graphs, prefill, softcot):
        monkeypatch.setattr(module, "input_device", lambda _: meta)
    for module in (architectures, kernels, loss):
        monkeypatch.setattr(module, "passes_trial", lambda *_: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no such device
    monkeypatch.setattr(spans, "flash_works", lambda *_: True)
    return meta


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", "granitemoehybrid", "gemma3_text", "gpt2"])
def test_a_step_and_its_sampling_read_nothing_back_and_take_as_many_operations_for_any_rows(model_type, monkeypatch):
    on_meta = use_meta(monkeypatch)
    model, counts = stock_model(model_type, **DENSE if "granite" in model_type else {}).to(on_meta, torch.bfloat16), []
    options = settings(do_sample=True, top_p=0.9, repetition_penalty=1.2)
    for rows in (2, 2, 2000):
        keys, regions = KeyPool(), [Region(9) for _ in range(rows)]
        keys.reserve(regions, [1] * rows)
        step = graphs.FixedStep(kernels.inference_copy(model), keys, rows + 3, 1024, on_meta)
        step.load([7] * rows, regions)
        chains = [RunningChain(0, 0, request(model, PROMPTS[0], options), False)] * rows
        with torch.inference_mode(), gpu_stand_ins.Recorder() as recorder:
            with upstream.only_recordable_operators():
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


def test_a_head_on_another_device_passes_its_trial():
    def bring_back(_, __, output):  # as accelerate does for the whole model, but not for its parts
        output.logits = output.logits.cpu()

    model = stock_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: gpu_stand_ins.OnAnotherDevice(logits))
    model.register_forward_hook(bring_back)
    assert loss.head_runs_alone(model)


def test_the_loss_is_on_the_first_device_wherever_the_head_is(monkeypatch):
    model = stock_model("llama")
    embeds, *rows = batch(model)
    model.model.to(first := use_meta(monkeypatch))
    model.lm_head.register_forward_pre_hook(lambda _, states: torch.ones(states[0].shape))
    assert loss.packed_loss(model, embeds.detach().to(first), *rows, None, None).device == first


def test_4bit_layers_get_flash_attention_where_autocast_makes_norms_fp32(as_on_cuda, monkeypatch, tmp_path):
    pytest.importorskip("bitsandbytes")
    stock_model("llama", hidden_size=64, head_dim=16).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, dtype="bfloat16")
    packed, rms_norm, asked = loss.training_copy(model), torch.rms_norm, set()
    monkeypatch.setattr(torch, "rms_norm", lambda *given: rms_norm(*given).float())  # as on CUDA with torch 2.13
    monkeypatch.setattr(spans, "has_flash", lambda _, dtype: asked.add(dtype))
    with torch.autocast("cpu"):
        prefill.read_prompts(packed, [upstream.embed_tokens(model, torch.arange(5))], [range(5)])
    assert asked == {torch.bfloat16}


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
