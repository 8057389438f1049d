"""The rows' common start is computed once, and every weight that trains gets the plain gradient."""

import gc
import weakref

import pytest
import torch
from tiny import stock_model
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from engine.test_attention import CLOSE, batch, plain_loss
from engine.test_engine import SLOT
from softcot_hf.engine.attention import Packing, Segment
from softcot_hf.engine.int8 import int8_copy
from softcot_hf.engine.loss import packed_loss
from softcot_hf.engine.policy import Replies, policy_log_probs, read_once
from softcot_hf.engine.prefill import cache_prompts

START = list(range(40, 52))  # longer than the tiny models' windows
PROMPTS = [[*START, 9, 10], [*START, 11], [*START, 9, 13, 14]]
CHAINS = [[5, 6, 7], [9], [8, 8]]
checkpointing = pytest.mark.parametrize("reentrant", [None, False, True], ids=["stored", "checkpointed", "reentrant"])


class Tuned:
    """A model with offsets on the embeddings of `START`, as a tuned frame has."""

    def __init__(self, model_type, reentrant=None, **changes):
        self.model = stock_model(model_type, **changes)
        self.offsets = (0.1 * torch.randn(len(START), 32)).requires_grad_()
        if reentrant is not None:
            self.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            self.model.disable_input_require_grads()

    def embed(self, ids):
        embeds = self.model.get_input_embeddings()(torch.tensor(ids))
        return torch.cat([embeds[: len(START)] + self.offsets.to(embeds), embeds[len(START) :]])

    def batch(self):
        """Padded on the right. Each row's last two tokens are its reply."""
        rows = [[*prompt, 30, 31] for prompt in PROMPTS]
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        labels = ids.masked_fill((ids != 30) & (ids != 31), -100)
        return pad_sequence(list(map(self.embed, rows)), batch_first=True), ids, (ids != 0).long(), labels

    def take_gradients(self):
        weights = [self.offsets, *(weight for weight in self.model.parameters() if weight.requires_grad)]
        gradients = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        return gradients


@pytest.fixture
def passes(monkeypatch):
    """A list that gains the number of tokens each time that a packed pass runs its first layer."""
    seen, attend = [], Packing.attend

    def counted(packing, layer, q, *others):
        if layer == 0 and type(packing) is Packing:
            seen.append(len(q))
        return attend(packing, layer, q, *others)

    monkeypatch.setattr(Packing, "attend", counted)
    return seen


@checkpointing
@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_the_loss_reads_a_tuned_start_once_and_gives_its_gradient(model_type, reentrant, kernel, passes):
    tuned = Tuned(model_type, reentrant)
    (wanted := plain_loss(tuned.model, *tuned.batch())).backward()
    gradients = tuned.take_gradients()
    found = packed_loss(tuned.model, *tuned.batch(), None, None, shared=len(START))
    assert passes == [len(START) + 3 + 2 + 4]
    found.backward()
    assert_close((found, tuned.take_gradients()), (wanted, gradients), **CLOSE)


@pytest.mark.parametrize("change", ["labels on the start", "a first row without labels", "equal rows", "one row"])
def test_a_trained_backbone_learns_from_a_start_that_any_rows_share(change, passes):
    tuned, shared, own_tokens = Tuned("llama"), len(START), 3 + 2 + 4
    tuned.model.requires_grad_(True)

    def inputs():
        embeds, ids, mask, labels = tuned.batch()
        if change == "labels on the start":
            labels[1:, :4] = ids[1:, :4]
        elif change == "a first row without labels":
            labels[0] = -100
        rows = {"equal rows": [2, 2], "one row": [2]}.get(change, [0, 1, 2])
        return embeds[rows], ids[rows], mask[rows], labels[rows]

    if change == "a first row without labels":
        own_tokens = 1 + 2 + 4
    elif change in ("equal rows", "one row"):
        shared, own_tokens = len(PROMPTS[2]) + 2, 0
    (wanted := plain_loss(tuned.model, *inputs())).backward()
    gradients = tuned.take_gradients()
    (found := packed_loss(tuned.model, *inputs(), None, None, shared=shared)).backward()
    assert_close((found, tuned.take_gradients()), (wanted, gradients), **CLOSE)
    assert passes == [shared + own_tokens]


@checkpointing
@pytest.mark.parametrize("trained", ["embed_tokens", "layers.0.self_attn.v_proj", "1.input_layernorm", "lm_head"])
def test_a_weight_that_is_unfrozen_later_gets_its_whole_gradient(trained, reentrant):
    model = Tuned("llama", reentrant).model
    _, ids, mask, labels = batch(model)
    cached = cache_prompts(model, [row[: row.index(SLOT)] for row in ids.tolist()], 2**20)
    (weight,) = (weight for name, weight in model.named_parameters() if trained in name)

    def loss(function):
        return function(model, model.get_input_embeddings()(ids % 96), ids, mask, labels, SLOT, None, None, cached)

    assert_close(loss(packed_loss), loss(plain_loss), **CLOSE)
    weight.requires_grad_(True)
    found, wanted = (torch.autograd.grad(loss(function), weight)[0] for function in (packed_loss, plain_loss))
    assert_close(found, wanted, **CLOSE)
    weight.requires_grad_(False).sub_(wanted)  # after which the cached keys would be wrong
    assert_close(loss(packed_loss), loss(plain_loss), **CLOSE)


def plain_log_probs(tuned, prompt):
    logits = [tuned.model(inputs_embeds=tuned.embed(prompt + chain)[None]).logits[0] for chain in CHAINS]
    return torch.cat([own[len(prompt) - 1 : -1] for own in logits]).div(0.7).log_softmax(-1)


@checkpointing
@pytest.mark.parametrize("model_type", ["mistral", "gpt2"])
def test_many_passes_share_one_forward_and_one_backward_pass_of_the_start(model_type, reentrant, kernel, passes):
    tuned, arrivals = Tuned(model_type, reentrant), []
    tuned.model.get_decoder().requires_grad_(model_type == "gpt2")
    for prompt in PROMPTS:
        plain_log_probs(tuned, prompt)[:, 3].mean().backward()
    wanted, start = tuned.take_gradients(), Segment(tuned.embed(START))
    start.embeds.register_hook(arrivals.append)
    with read_once(tuned.model, start):
        for prompt in PROMPTS:
            group = Replies(tuned.embed(prompt), CHAINS)
            policy_log_probs(tuned.model, [group], 0.7, SLOT, start)[:, 3].mean().backward()
    assert_close(tuned.take_gradients(), wanted, **CLOSE)
    runs = 1 if reentrant is None else 2
    assert sorted(passes) == sorted([len(START), 2 + 3, 1 + 3, 3 + 3] * runs) and len(arrivals) == 1


@pytest.mark.parametrize("bits", ["bfloat16", "int8"])
def test_with_fewer_bits_the_starts_gradient_is_close_to_the_exact_one(bits, kernel):
    if bits == "int8" and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("int8 is for x86.")
    tuned = Tuned("llama", initializer_range=0.05)
    sum(plain_log_probs(tuned, prompt)[:, 3].mean() for prompt in PROMPTS).backward()
    (wanted,) = tuned.take_gradients()
    model = int8_copy(tuned.model) if bits == "int8" else tuned.model.bfloat16()
    with read_once(model, start := Segment(tuned.embed(START))):
        for prompt in PROMPTS:
            policy_log_probs(model, [Replies(tuned.embed(prompt), CHAINS)], 0.7, SLOT, start)[:, 3].mean().backward()
    assert start.kept and (tuned.offsets.grad - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(("model_type", "tokens"), [("mistral", [len(START) + 6 + 9]), ("gemma2", [])])
@pytest.mark.filterwarnings("ignore:The gemma2 model takes")
def test_the_prompts_of_one_pass_share_their_start_if_the_model_can_pack(model_type, tokens, passes):
    tuned = Tuned(model_type)
    groups = [Replies(tuned.embed(prompt), CHAINS) for prompt in PROMPTS]
    found = policy_log_probs(tuned.model, groups, 0.7, SLOT, Segment(tuned.embed(START)))
    assert_close(found, torch.cat([plain_log_probs(tuned, prompt) for prompt in PROMPTS]), **CLOSE)
    assert passes == tokens


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("apart", [False, True], ids=["in the same pass", "in a pass of its own"])
def test_with_checkpointing_a_shared_start_keeps_no_layers_activations(apart, reentrant, kernel):
    tuned, activations, alive = Tuned("llama", reentrant, num_hidden_layers=4), [], []

    def note(_, __, output):
        if output.requires_grad:
            alive.append(sum(storage() is not None for storage in activations))
            activations.append(weakref.ref(output.untyped_storage()))

    for layer in tuned.model.model.layers:
        # Autograd saves the norm's output for the gradient of the keys' projection.
        layer.input_layernorm.register_forward_hook(note)
        layer.self_attn.k_proj.weight.requires_grad_(True)
    gc.disable()
    try:
        if apart:
            with read_once(tuned.model, start := Segment(tuned.embed(START))):
                group = Replies(tuned.embed(PROMPTS[0]), CHAINS)
                policy_log_probs(tuned.model, [group], 1, SLOT, start)[:, 3].sum().backward()
        else:
            packed_loss(tuned.model, *tuned.batch(), None, None, shared=len(START)).backward()
    finally:
        gc.enable()
    assert len(alive) == (16 if apart else 8) and max(alive) <= 1


def test_a_weight_that_only_a_hook_knows_gets_its_gradient_from_the_prompts_too():
    model, steering = stock_model("llama"), torch.zeros(32, requires_grad=True)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + steering)
    losses = (loss(model, *batch(model), SLOT, None) for loss in (packed_loss, plain_loss))
    assert_close(*(torch.autograd.grad(loss, steering) for loss in losses), **CLOSE)
