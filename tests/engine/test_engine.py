import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random
from threading import Barrier, active_count
from types import SimpleNamespace

import pytest
import torch
from tiny import stock_model
from transformers import GenerationConfig

from softcot_hf.engine import Request, Settings, Written, choosing, kernels, memory, open_engine, pool
from softcot_hf.engine.constraints import Choices
from softcot_hf.engine.pool import KeyPool, Region, Step
from softcot_hf.engine.states import read_chain
from softcot_hf.upstream import embed_tokens

SLOT = 500
ENDS = list(range(1, 96, 9))
START = [11, 12, 13, 14, 15, 16, 17]
PROMPTS = [[*START, *range(20 + n, 20 + 3 * n), SLOT, SLOT, 90 - n] for n in range(5)]
# Llama is batched continuously. Gemma 2, whose scores are soft-capped, goes through `generate`.
both = pytest.mark.parametrize("model", ["llama", "gemma2"], indirect=True)


@pytest.fixture
def model(request):
    return stock_model(getattr(request, "param", "llama"))


def settings(**options):
    return Settings(GenerationConfig(eos_token_id=ENDS), SLOT, **options)


def request(model, ids, options=None, seeds=(0,), steps=8, **others):
    def embeds():
        slots = torch.tensor(ids) == SLOT
        words = embed_tokens(model, torch.tensor(ids).masked_fill(slots, 0))
        thoughts = torch.randn(words.shape, generator=torch.Generator().manual_seed(sum(ids))) / 3
        return torch.where(slots[:, None], thoughts.to(words), words)

    return Request(ids, embeds, seeds, steps, options or settings(), **others)


@torch.no_grad()
def plain(model, request, chain=0):
    """One chain with no cache and no batch. A sample is the top-k token on which the seed's next number falls."""
    options, random, embeds, reply = request.settings, Random(request.seeds[chain]), request.embeds(), []
    while len(reply) < request.max_new_tokens and not options.end_ids & set(reply):
        scores = model(inputs_embeds=embeds[None], use_cache=False).logits[0, -1].double()
        for seen in {*(request.ids if options.penalize_prompt else ()), *reply} - {SLOT}:
            scores[seen] *= options.repetition_penalty ** (-1 if scores[seen] > 0 else 1)
        if request.constraint:
            whole = [[*ids, end] for ids in request.constraint.token_ids for end in options.end_ids]
            allowed = {ids[len(reply)] for ids in whole if ids[: len(reply)] == reply}
            scores[[token for token in range(len(scores)) if token not in allowed]] = -torch.inf
        best, tokens = scores.topk(options.top_k if options.do_sample else 1)
        shares = (best / options.temperature).softmax(0)
        shares[shares < (options.config.min_p or 0) * shares[0]] = 0
        reply.append(int(tokens[(shares.cumsum(0) < (1 - random.random()) * shares.sum()).sum()]))
        embeds = torch.cat([embeds, embed_tokens(model, torch.tensor(reply[-1:]))])
    return reply


def expected(model, requests):
    return [[plain(model, one, chain) for chain in range(len(one.seeds))] for one in requests]


def decoded(engine, requests):
    return [[chain.token_ids for chain in chains] for _, chains in sorted(engine.decode(requests))]


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


def tokens_of(events, request_id):
    return [token for event in events if event.request_id == request_id for token in event.token_ids]


def pass_trials(model):
    """The trials of a model's first use are no part of decoding."""
    open_engine(model).check(settings())
    return True


def watch(model):
    """A list that gains the shape `[rows, tokens]` of each forward pass."""
    shapes = []
    model.base_model.norm.register_forward_hook(lambda _, __, states: shapes.append(list(states.shape[:2])))
    return shapes


@both
def test_requests_with_different_settings_share_a_batch_and_follow_only_their_seeds(model):
    options = [
        settings(),
        settings(do_sample=True, temperature=1.5, top_k=7),
        settings(do_sample=True, repetition_penalty=1.5),
        settings(repetition_penalty=9.0),
        settings(repetition_penalty=9.0, penalize_prompt=False),
    ]
    requests = [request(model, ids, own, [n, n + 9]) for n, (ids, own) in enumerate(zip(PROMPTS, options, strict=True))]
    wanted = expected(model, requests)
    assert len({len(chain) for chains in wanted for chain in chains}) > 2 and wanted[1][0] != wanted[1][1]
    for batch_size in (1, 3):
        assert decoded(open_engine(model, batch_size), requests) == wanted
    shapes = watch(model)
    pass_trials(model)
    shapes.clear()
    assert decoded(open_engine(model, 64), requests) == wanted
    assert len(shapes) <= 8 + 1  # a pass for each token, and one for the prefix


@both
def test_the_penalty_can_leave_the_prompt_out_and_never_sees_padding(model):
    def favour(_, __, logits):  # the pad token, then a token of the prompt
        return torch.zeros_like(logits).index_fill(-1, torch.tensor([0]), 3).index_fill(-1, torch.tensor([12]), 2)

    model.lm_head.register_forward_hook(favour)
    for penalize_prompt, reply in [(True, [0, 0]), (False, [0, 12])]:
        options = settings(repetition_penalty=2.0, penalize_prompt=penalize_prompt, pad_token_id=0)
        requests = [request(model, ids, options, steps=2) for ids in PROMPTS]
        assert decoded(open_engine(model), requests) == [[reply]] * len(PROMPTS)


@pytest.mark.parametrize(
    "options", [{"min_p": 0.3}, {"min_p": 0.3, "typical_p": 0.9999999}, {"num_beams": 2}, {"min_length": 16}], ids=str
)
def test_samples_with_options_of_generate_do_not_depend_on_the_batch(model, options):
    options, state = settings(do_sample=True, temperature=2.0, **options), torch.get_rng_state()
    requests = [request(model, ids, options, [n, n + 9], 6) for n, ids in enumerate(PROMPTS[:3])]
    together = decoded(open_engine(model), requests)
    assert together == decoded(open_engine(model, 1), requests[::-1])[::-1]
    assert any(first != second for first, second in together) and torch.equal(state, torch.get_rng_state())
    if options.config.min_p:
        assert together == expected(model, requests)


def test_beams_are_those_of_generate(model):
    requests = [request(model, ids, settings(num_beams=3)) for ids in PROMPTS]
    options = {"num_beams": 3, "max_new_tokens": 8, "eos_token_id": ENDS}
    wanted = [model.generate(inputs_embeds=one.embeds()[None], **options).tolist() for one in requests]
    assert decoded(open_engine(model), requests) == wanted != expected(model, requests)


@both
def test_tokens_come_one_by_one_and_a_request_joins_or_leaves_at_any_time(model):
    threads, engine, endless = active_count(), open_engine(model), settings(eos_token_id=None)
    first, dropped, late = (request(model, ids, endless) for ids in PROMPTS[:3])
    ids = [engine.add(first), engine.add(dropped)]
    events = engine.step() + engine.step()
    assert [len(event.token_ids) for event in events] == [1] * 4
    engine.abort(ids[1])
    ids.append(engine.add(late))
    events += drain(engine)
    wanted = [plain(model, first), plain(model, dropped)[:2], plain(model, late)]
    assert [tokens_of(events, request_id) for request_id in ids] == wanted
    assert [(event.request_id, event.truncated) for event in events if event.finished] == [(0, True), (2, True)]
    engine.add(first)
    engine.step()
    engine.abort(3)
    assert engine.step() == [] and not engine.busy and active_count() <= threads


@pytest.mark.parametrize("model", ["llama", "mistral"], indirect=True)
def test_a_later_request_may_have_all_some_or_none_of_the_prefix(model):
    engine, endless = open_engine(model), settings(eos_token_id=None)
    prompts = [*PROMPTS[:2], [*START[:4], 40, SLOT, 41], [50, 51, 52], START[:3], START[:1], PROMPTS[3]]
    requests = [request(model, ids, endless) for ids in prompts]
    requests.append(replace(requests[0], embeds=lambda: requests[0].embeds().flip(0)))  # the same ids, other embeddings
    engine.add(requests[0]), engine.add(requests[1])
    events = []
    for later in requests[2:]:
        events += engine.step()
        engine.add(later)
    events += drain(engine)
    assert [[tokens_of(events, n)] for n in range(len(requests))] == expected(model, requests)


def test_the_prefix_and_each_prompt_run_once_and_embeddings_are_made_in_turn(model):
    shapes, made = watch(model), []
    pass_trials(model)
    shapes.clear()
    requests = [request(model, ids, settings(do_sample=True), [1, 2, 3], 1) for ids in PROMPTS]
    requests = [replace(one, embeds=lambda one=one: made.append(one) or one.embeds()) for one in requests]
    for count, _ in enumerate(open_engine(model, 3).decode(requests), 1):
        assert len(made) == count
    assert [tokens for _, tokens in shapes] == [len(START), *(len(ids) - len(START) for ids in PROMPTS)]


def framed(model, count, frame=0, **options):
    """Requests that start with the same 100 tokens, whose embeddings depend on `frame`, and go on with 5 others."""
    prompts = [[*(7 * place % 90 for place in range(100)), 90 + n % 6, 40 + n, SLOT, SLOT, 3] for n in range(count)]
    offsets = torch.arange(105)[:, None].lt(100) * frame / 9
    requests = [request(model, ids, settings(do_sample=True, eos_token_id=None), **options) for ids in prompts]
    return [replace(one, embeds=lambda one=one: one.embeds() + offsets) for one in requests]


@pytest.fixture
def tokens_read(monkeypatch):
    """A list that gains the number of tokens in each pass that decodes."""
    counts, inputs = [], Step._arguments
    monkeypatch.setattr(Step, "_arguments", lambda step: counts.append(sum(step.counts)) or inputs(step))
    return counts


@pytest.mark.parametrize("arrival", ["together", "while it runs", "when it is idle", "in later rounds"])
@pytest.mark.parametrize("frames", [1, 2])
def test_the_common_start_is_read_once_however_requests_arrive(model, kernel, tokens_read, arrival, frames):
    requests = [framed(model, 6, n % frames, steps=2)[n] for n in range(6)]
    wanted, engine, events = expected(model, requests), open_engine(model, 4), []
    pass_trials(model), tokens_read.clear()
    if arrival == "in later rounds":
        found, asked = [], requests[:1]
        for _, chains in engine.decode(asked):
            found.append([chains[0].token_ids])
            asked += requests[len(asked) :][:1]
    else:
        for one in requests:
            engine.add(one)
            events += [] if arrival == "together" else engine.step() if arrival == "while it runs" else drain(engine)
        events += drain(engine)
        found = [[tokens_of(events, n)] for n in range(6)]
    assert found == wanted and sum(tokens_read) == 100 * frames + 6 * (5 + 1)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_request_that_is_repeated_on_an_idle_engine_is_computed_exactly_as_before(model, kernel, earlier):
    asked, other = framed(model, 2, wants_log_probs=True)
    asked = request(model, [*asked.ids[:100], *range(40), SLOT, 3], asked.settings, wants_log_probs=True)
    engine, found = open_engine(model), []
    for one in [*[other] * earlier, asked, asked, asked]:
        engine.add(one)
        found.append(drain(engine)[-1].log_probs)
    assert found[-3] == found[-2] == found[-1] and len(found[-1]) == 8


@pytest.mark.parametrize("change", ["in place", "through data", "moved"])
def test_a_kept_start_is_not_used_with_other_weights(model, change):
    engine, requests, weight = open_engine(model), framed(model, 2), model.model.layers[0].self_attn.v_proj.weight
    if change == "through data":  # which only the end of `decode` guards against
        decoded(engine, requests)
        weight.data.neg_()
    else:
        engine.add(requests[0]), drain(engine)
        weight.neg_() if change == "in place" else setattr(weight, "data", -weight)
    assert decoded(engine, requests) == expected(model, requests)


def test_a_full_pool_puts_back_only_the_newest_chains_and_keeps_the_common_start(model, kernel, monkeypatch):
    monkeypatch.setattr(pool, "GROWTH", 2), monkeypatch.setattr("softcot_hf.engine.continuous.GROWTH", 2)
    monkeypatch.setattr("softcot_hf.engine.continuous._WORTH_SHARING", 10**9)
    monkeypatch.setattr("softcot_hf.engine.continuous.most_tokens", lambda *_: 460)
    requests, passes, inputs = framed(model, 4, steps=60, wants_states=True), [], Step._arguments
    pass_trials(model)
    monkeypatch.setattr(Step, "_arguments", lambda step: passes.append((step.pool.size, step.counts)) or inputs(step))
    with warnings.catch_warnings(action="error"):
        found = list(open_engine(model).decode(requests))
    assert [[chains[0].token_ids] for _, chains in sorted(found)] == expected(model, requests)
    for index, (chain,) in found:
        wanted = read_chain(model, requests[index].embeds(), chain.token_ids)
        torch.testing.assert_close(chain.states, wanted, atol=2e-4, rtol=2e-4)
    # Three prompts fit at first. The third is read again with its reply, and the fourth waits for room.
    start, *prompts, again, last = (count for _, counts in passes for count in counts if count > 4)
    assert (start, prompts, last) == (100, [5] * 3, 5) and 45 < again < 60
    assert [index for index, _ in found] == [0, 1, 2, 3] and max(size for size, _ in passes) <= 461


@pytest.mark.parametrize("model", ["llama", "mistral"], indirect=True)
def test_long_prompts_are_read_in_pieces(model, kernel, tokens_read, monkeypatch):
    monkeypatch.setattr(pool, "PIECE_TOKENS", 16), monkeypatch.setattr("softcot_hf.engine.continuous.PIECE_TOKENS", 16)
    start = [7 * place % 90 for place in range(140)]
    requests = [request(model, [*start, *range(n, 40 + n)], seeds=[0, 1], steps=3) for n in range(4)]
    pass_trials(model), tokens_read.clear()
    assert decoded(open_engine(model), requests) == expected(model, requests)
    assert tokens_read[:18] == [*[16] * 8, 12, *[16, 8] * 4, 4 * 16]


@both
@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("cause", ["choosing", "the model"])
def test_an_error_in_a_step_ends_only_the_request_that_causes_it(model, cause, place, monkeypatch):
    requests = [request(model, ids, settings(do_sample=True, eos_token_id=None), [n]) for n, ids in enumerate(PROMPTS)]
    wanted, engine, choose = expected(model, requests), open_engine(model), choosing.choose

    def choose_or_fail(logits, chains):
        if any(chain.request_id == place and len(chain.tokens) == 2 for chain in chains):
            raise RuntimeError("This row is bad.")
        return choose(logits, chains)

    def read_or_fail(_, __, kwargs):
        if kwargs.get("inputs_embeds") is not None and kwargs["inputs_embeds"].max() > 99:
            raise RuntimeError("This row is bad.")

    if cause == "choosing":
        monkeypatch.setattr(choosing, "choose", choose_or_fail)
    else:
        model.base_model.register_forward_pre_hook(read_or_fail, with_kwargs=True)
        requests[place] = replace(requests[place], embeds=lambda: torch.full((len(PROMPTS[place]), 32), 100.0))
    for one in requests:
        engine.add(one)
    events, others = drain(engine), [n for n in range(5) if n != place]
    assert [(event.request_id, str(event.error)) for event in events if event.error] == [(place, "This row is bad.")]
    assert [[tokens_of(events, n)] for n in others] == [wanted[n] for n in others]


def test_a_prompt_whose_keys_overflow_spoils_no_other(model, kernel):
    bad, *others = framed(model, 7, steps=3)
    bad = replace(bad, embeds=lambda embeds=bad.embeds: embeds().index_fill(0, torch.tensor([101]), 3e38))
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, *inputs[1:]))
    (engine := open_engine(model)).add(bad)
    events = engine.step()
    for one in others:
        engine.add(one)
    events += drain(engine)
    assert [[tokens_of(events, n)] for n in range(1, 7)] == expected(model, others)


def test_a_long_chain_outgrows_the_cache(model):
    requests = [request(model, ids, settings(eos_token_id=None), steps=80) for ids in PROMPTS[:1]]
    assert list(open_engine(model).decode(requests)) == [(0, [Written(plain(model, requests[0]), truncated=True)])]


@both
@pytest.mark.parametrize(
    ("embeds", "message"),
    [(lambda: 1 / 0, "by zero"), (lambda: torch.zeros(3, 32), "shape"), (lambda: torch.zeros(12, 32) / 0, "NaN")],
)
def test_a_request_with_bad_embeddings_harms_no_other(model, embeds, message):
    requests = [request(model, ids) for ids in PROMPTS[:3]]
    requests[1] = replace(requests[1], embeds=embeds, seeds=[0, 1])
    engine = open_engine(model)
    for one in requests:
        engine.add(one)
    events = drain(engine)
    (failure,) = (event for event in events if event.request_id == 1)
    assert message in str(failure.error) and [[tokens_of(events, n)] for n in (0, 2)] == expected(model, requests[::2])
    finished = []
    with pytest.raises(type(failure.error), match=message):
        finished.extend(index for index, _ in engine.decode(requests))
    assert sorted(finished) == [0, 2] and not engine.busy


@both
def test_an_engine_is_used_again_after_a_stop_an_interrupt_or_more_training(model):
    engine, requests = open_engine(model, 2), [request(model, ids) for ids in PROMPTS[:3]]
    finished = engine.decode(requests)
    next(finished)
    with pytest.raises(RuntimeError, match="unfinished"):
        decoded(engine, requests)
    finished.close()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        decoded(engine, requests)
    before = decoded(engine, requests)
    model.model.layers[0].self_attn.v_proj.weight.neg_()
    assert decoded(engine, requests) == expected(model, requests) != before


@both
@pytest.mark.parametrize("stream", [False, True])
def test_running_out_of_memory_halves_the_batch_and_keeps_what_is_written(model, stream):
    requests = [request(model, ids, settings(do_sample=True, eos_token_id=None), [n]) for n, ids in enumerate(PROMPTS)]
    wanted, passes, engine, armed = expected(model, requests), watch(model), open_engine(model), []

    def short_of_memory(_, __, logits):
        if armed and len(passes) > armed[0] + 2 and logits[..., 0].numel() > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.lm_head.register_forward_hook(short_of_memory)
    ids = [engine.add(one, stream) for one in requests]
    armed.append(len(passes))
    with pytest.warns(UserWarning, match="batch_size=2"):
        events = drain(engine)
    assert [[tokens_of(events, request_id)] for request_id in ids] == wanted


def test_an_option_whose_value_is_the_token_zero_is_applied(model):
    with pytest.warns(UserWarning, match="forced_eos_token_id"):
        options = settings(forced_eos_token_id=0, eos_token_id=None)
        ((_, (chain,)),) = open_engine(model).decode([request(model, PROMPTS[0], options, steps=3)])
    assert chain.token_ids[2:] == [0]


@pytest.mark.parametrize("machine_rows, container_rows", [(3, None), (3, 100), (100, 3)])
def test_only_as_many_chains_start_as_the_free_memory_holds(model, monkeypatch, machine_rows, container_rows):
    requests, config = [request(model, ids, steps=40) for ids in PROMPTS], model.config
    row = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4 * (len(PROMPTS[1]) + 40)
    row *= memory.POOL_SPARE / 0.8
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=(machine_rows + 0.9) * row))
    container = container_rows and SimpleNamespace(available=(container_rows + 0.9) * row)
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: container)
    engine = open_engine(model, 5)
    for one in requests:
        engine.add(one)
    with warnings.catch_warnings(action="error"):
        first, rest = engine.step(), drain(engine)
    assert len(first) == 3 and [[tokens_of(first + rest, n)] for n in range(5)] == expected(model, requests)


def test_memory_that_others_take_meanwhile_halves_the_batch(model, monkeypatch):
    requests = [request(model, ids) for ids in PROMPTS]
    monkeypatch.setattr(pool, "available_bytes", lambda: 3 * 3 * 2 * 8 * 4 * (len(PROMPTS[-1]) + 16))  # for 3 rows
    with pytest.warns(UserWarning, match="batch_size=2"):
        assert decoded(open_engine(model), requests) == expected(model, requests)


@pytest.mark.parametrize("model", ["gemma2"], indirect=True)
def test_a_batch_of_generate_that_nears_the_containers_limit_is_halved(model, monkeypatch):
    requests = [request(model, ids, settings(eos_token_id=None), steps=12) for ids in PROMPTS]
    wanted, container = expected(model, requests), SimpleNamespace(available=50)

    def take_memory(module, inputs, logits):  # a unit for each token of each row, which a smaller batch gives back
        container.available = container.available - 5 if len(logits) == 5 else 50

    model.lm_head.register_forward_hook(take_memory)
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: container)
    with pytest.warns(UserWarning, match="batch_size=2"):
        assert decoded(open_engine(model), requests) == wanted


@both
def test_running_out_of_memory_with_one_chain_is_an_error(model):
    def short_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model.lm_head.register_forward_hook(short_of_memory)
    with warnings.catch_warnings(action="ignore"), pytest.raises(torch.OutOfMemoryError):
        decoded(open_engine(model), [request(model, ids) for ids in PROMPTS])


@both
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 9.0}, {"num_beams": 3}], ids=str)
def test_a_reply_is_exactly_one_of_the_choices(model, options):
    choices = Choices(["a", "ab", "abc", "d"], [[5], [5, 6], [5, 6, 7], [8, 9]])
    options = settings(eos_token_id=2, **options)
    seeds = range(6 if options.do_sample else 1)
    requests = [request(model, ids, options, [9 * len(ids) + n for n in seeds], constraint=choices) for ids in PROMPTS]
    free = request(model, PROMPTS[0], options)
    *constrained, (unconstrained,) = decoded(open_engine(model), [*requests, free])
    replies = {tuple(chain) for chains in constrained for chain in chains}
    allowed = {(*ids, 2) for ids in choices.token_ids}
    assert replies == allowed if options.do_sample else replies <= allowed
    assert tuple(unconstrained) not in allowed
    if not options.config.num_beams:
        assert constrained == expected(model, requests)


def test_two_engines_and_the_plain_model_run_at_once(model):
    requests, ids = [request(model, ids) for ids in PROMPTS], torch.tensor([START])
    wanted, logits = expected(model, requests), model(ids).logits
    meeting, met, armed = Barrier(3, timeout=60), [], []

    def meet(*_):  # all three threads are inside the model together
        if armed and not met:
            met.append(meeting.wait())

    model.model.layers[0].register_forward_pre_hook(meet)
    armed.append(pass_trials(model))
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(decoded, open_engine(model, size), requests) for size in (2, 64)]
        assert torch.equal(pool.submit(lambda: model(ids).logits).result(), logits)
        assert [run.result() for run in runs] == [wanted, wanted]


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="The kernels are for x86.")
@pytest.mark.parametrize("kernel", [kernels.blocked, kernels.onednn])
def test_each_cpu_kernel_gives_the_plain_tokens(monkeypatch, kernel):
    used, model = [], stock_model("llama", hidden_size=128, head_dim=32, attention_bias=True)
    monkeypatch.setattr(kernels, "best_kernel", lambda: lambda layer, x: used.append(x.dtype) or kernel(layer, x))
    model.model.layers[0].self_attn.q_proj.bias.normal_()
    requests = [request(model, ids) for ids in PROMPTS]
    assert decoded(open_engine(model), requests) == expected(model, requests)
    assert decoded(open_engine(model.double()), requests) == expected(model, requests)
    assert set(used) == {torch.float32}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shared", [0, 30])
def test_bf16_attention_is_exact_with_large_keys(shared, autocast):
    torch.manual_seed(0)
    rows, length, scale = 40, 60, 128**-0.5
    q, (k, v) = torch.randn(4, rows, 128).bfloat16() * 2, torch.randn(2, rows, 2, length, 128).bfloat16()
    k *= 27
    k[:, :, :shared], v[:, :, :shared] = k[0, :, :shared].clone(), v[0, :, :shared].clone()
    own, prefix, regions = KeyPool(), KeyPool(shared), [Region(length - shared, shared) for _ in range(rows)]
    own.reserve(regions, [length - shared] * rows)
    prefix.write(0, torch.arange(shared), *(x[0, :, :shared].transpose(0, 1) for x in (k, v)))
    for row, region in enumerate(regions):
        keys, values = (x[row, :, shared:-1].transpose(0, 1) for x in (k, v))
        region.length = len(keys)
        own.write(0, region.start + torch.arange(region.length), keys, values)
    step = Step(pool=own, regions=regions, counts=[1] * rows, embeds=[], prefix=prefix if shared else None)
    with torch.autocast("cpu", enabled=autocast):
        found = step.attend(0, q.transpose(0, 1), k[:, :, -1], v[:, :, -1], scale, None)
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    exact = torch.einsum("rhl,rhld->rhd", (torch.einsum("hrd,rhld->rhl", q.double(), k) * scale).softmax(-1), v)
    assert (found - exact).norm() / exact.norm() < 0.004


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: open_engine(model, 0), "batch_size"),
        (lambda model: open_engine(model, 1, "fast"), "Unknown engine"),
        (lambda model: open_engine(model, 1, "vllm"), "base_url"),
        (lambda model: settings(do_sample=True, temperature=0), "temperature"),
        (lambda model: settings(repetition_penalty=-1), "repetition_penalty"),
        (lambda model: open_engine(model).check(settings(prompt_lookup_num_tokens=2)), "prompt_lookup_num_tokens"),
        (lambda model: open_engine(model).add(request(model, [])), "at least one token"),
        (lambda model: open_engine(model).add(request(model, [3], steps=0)), "max_new_tokens"),
        (lambda model: open_engine(model).add(request(model, [3], constraint=Choices(["x"], [ENDS]))), "'x' contains"),
        (lambda model: decoded(open_engine(model), [request(model, [3], settings(temprature=2))]), "temprature"),
        (lambda model: Choices([], []), "at least one text"),
    ],
)
def test_a_mistake_is_named(model, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(model)
