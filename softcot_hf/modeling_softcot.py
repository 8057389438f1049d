"""SoftCoT.

assistant reads  [assistant instruction, question, N placeholders]       `_assistant_states`
thoughts       = projector(its last hidden states at the placeholders)   `thoughts_for`
backbone reads   [instruction, question, N thoughts]                     `embed`
backbone writes  a rationale, then an answer                             `forward`, `generate`, `solve`
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from . import thought_sets
from .backward import checkpointing_in_eval_mode, packed_loss, weighted_loss
from .checkpoint.pretrained import SoftCoTPreTrainedModel
from .configuration_softcot import SoftCoTConfig
from .decoding.continuous import input_device
from .decoding.packed import can_pack
from .decoding.request import DEFAULT_BATCH_SIZE
from .decoding.stock import generate_from_embeds, refuse_unsupported
from .processing.examples import IGNORED, Example, prompt_ids, tokenize_example, unpadded
from .processing.reader import check_length
from .processing.template import decode, encode
from .projector import FittedProjector, ScaledProjector, Vectors, build_projector
from .prompts import ASSISTANT_INSTRUCTION, CALIBRATION_QUESTIONS, NEUTRAL_TEXT, PLACEHOLDER
from .solving import Solution, Solver
from .tasks.splits import fingerprint

STATE_CACHE_BYTES = 2**30
_DEFAULTS = {"num_thoughts": 4, "assistant_instruction": ASSISTANT_INSTRUCTION, "placeholder": PLACEHOLDER}
_DEFAULTS |= {"projector_init": "scaled", "layout": None, "thought_position": "question"}


class SoftCoTForCausalLM(SoftCoTPreTrainedModel, GenerationMixin):
    """A frozen assistant, a trained projector and a frozen backbone, behind the interface of a causal LM."""

    methods: ClassVar = {"softcot": _DEFAULTS, "softcot++": _DEFAULTS | thought_sets.DEFAULTS}

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        self._thoughts_enabled = True
        self._warned_of_plain_prompt = False
        self._remembering = False
        self._states: dict[tuple[tuple[int, ...], int, torch.dtype], Tensor] = {}

    def _build(self) -> None:
        config = self.config
        assert config.assistant_hidden_size and config.hidden_size
        sizes = config.assistant_hidden_size, config.hidden_size, config.num_thoughts
        self.projector = build_projector(config.projector_init, *sizes)
        if config.num_sets > 1:
            self.placeholders = Vectors(config.num_sets, config.assistant_hidden_size, thought_sets.PACE)

    @property
    def slot_id(self) -> int:
        assert self.config.slot_id is not None
        return self.config.slot_id

    def _assistant_states(self, question: str, count: int) -> Tensor:
        """`[sets, count, assistant hidden]`. Only SoftCoT++ has more than one set.

        One question at a time: not even the rounding then depends on the batch, so a resumed run is bit-identical
        although it starts with no cached states.
        """
        read = self.reader.assistant_ids(question, count)
        if (known := self._states.get((tuple(read), count, self.assistant.dtype))) is not None:
            return known
        ids = torch.tensor([read], device=input_device(self.assistant))
        if self.config.num_sets > 1:
            return thought_sets.assistant_states(self.assistant, ids, count, self.placeholders())
        with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
            # Without its head, whose weights torch copies on a CPU for even one position's logits.
            states = self.assistant.base_model(input_ids=ids, use_cache=False).last_hidden_state[:, -count:]
        if self.training or self._remembering:
            self.remember_states(question, states)
        return states

    def remember_states(self, question: str, states: Tensor) -> None:
        """A full cache keeps what it has: over shuffled epochs, evicting would gain nothing."""
        if len(self._states) * states.nbytes < STATE_CACHE_BYTES:
            read = self.reader.assistant_ids(question, count := states.shape[1])
            self._states[tuple(read), count, self.assistant.dtype] = states.to("cpu", copy=True)

    @contextmanager
    def _reading_once(self) -> Iterator[None]:
        """Until this ends, the assistant's states are cached as they are in training."""
        before = self._remembering, self._states
        self._remembering, self._states = True, dict(self._states)
        try:
            yield
        finally:
            self._remembering, self._states = before

    def sets_for(self, questions: Sequence[str], count: int) -> Tensor:
        """`[len(questions), sets, count, hidden]`"""
        weight = self.projector.weight
        states = torch.stack([self._assistant_states(question, count).to(weight) for question in questions])
        with torch.autocast(weight.device.type, enabled=False):
            return self.projector(states)

    def thoughts_for(self, questions: Sequence[str], count: int) -> Tensor:
        """`[len(questions), count, hidden]`: the first set."""
        return self.sets_for(questions, count)[:, 0]

    def soft_thoughts(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`[batch, N, hidden]`: the thoughts for the slots in `input_ids`."""
        return self.thoughts_for(*self._read(input_ids, attention_mask))

    def _read(self, input_ids: Tensor, mask: Tensor | None) -> tuple[list[str], int]:
        """The questions, and the number of slots."""
        questions, count = self.reader.questions(unpadded(input_ids, mask))
        if self.training:
            self.training_questions.update(map(fingerprint, questions))
        return questions, count

    def embed(self, input_ids: Tensor, thoughts: Tensor | None, attention_mask: Tensor | None = None) -> Tensor:
        """`[batch, length, hidden]`: the backbone's embeddings, with `thoughts` in the slots' places."""
        slots = input_ids == self.slot_id
        # The slot has no row in the table, so any id stands in for the look-up.
        embeds = self.get_input_embeddings()(input_ids.masked_fill(slots, 0).to(input_device(self.backbone)))
        if thoughts is None:
            return embeds
        if attention_mask is not None:
            slots = slots & attention_mask.bool()
        return embeds.masked_scatter(slots[..., None].to(embeds.device), thoughts.to(embeds))

    def prompt_embeds(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`[batch, length, hidden]`: what the backbone reads, and what an inference engine takes."""
        if self._thinks(input_ids):
            return self.embed(input_ids, self.soft_thoughts(input_ids, attention_mask), attention_mask)
        if (input_ids == self.slot_id).any():
            raise ValueError("With thoughts disabled, embeddings cannot mask out slots. Prompt with num_thoughts=0.")
        return self.embed(input_ids, None)

    def _thinks(self, input_ids: Tensor, cached: int = 0) -> bool:
        """Whether this input gets thoughts. Unless it continues a cache or the backbone is tuned, it must."""
        slots_optional = cached or self.tunes_backbone
        return self._thoughts_enabled and (not slots_optional or bool((input_ids == self.slot_id).any()))

    @contextmanager
    def disable_thoughts(self) -> Iterator[None]:
        """Run the bare backbone, with any slots masked out."""
        enabled, self._thoughts_enabled = self._thoughts_enabled, False
        try:
            yield
        finally:
            self._thoughts_enabled = enabled

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        skip_logits: bool | None = None,
        row_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """The backbone's output, with the thoughts in place. Other arguments go to the backbone.

        `skip_logits=True` allows a faster way to the same loss and gradients, which gives no logits. It is the default
        in a training step of the `Trainer`. `row_weights`, `[batch]`, multiplies each row's share of the loss.
        """
        self.require_whole_backbone()
        if input_ids is None or kwargs.pop("inputs_embeds", None) is not None:
            raise ValueError("The thoughts come from `input_ids`. For `inputs_embeds`, call model.backbone.")
        length, cached = input_ids.shape[1], _cached_length(kwargs)
        mask = input_ids.new_ones(len(input_ids), cached + length) if attention_mask is None else attention_mask
        if mask.shape != (len(input_ids), cached + length):
            raise ValueError("attention_mask must be [batch, length], and cover any cached tokens too.")
        slots = input_ids == self.slot_id
        if not self._thoughts_enabled:
            mask = torch.cat([mask[:, :cached], mask[:, cached:] * ~slots], 1)
        check_length(int(mask.sum(1).max()), self.backbone.config, "backbone")

        new, count = mask[:, cached:], kwargs.get("num_items_in_batch")
        if labels is not None:
            # A slot is no word to predict, and padding neither predicts nor is predicted.
            labels = labels.masked_fill(slots | (new == 0) | (new.roll(1, 1) == 0), IGNORED)
        if skip_logits is None:
            skip_logits = self.training and "num_items_in_batch" in kwargs
        fast = skip_logits and self._thoughts_enabled and set(kwargs) <= {"num_items_in_batch"}
        own = fast and row_weights is None
        if own and labels is not None and (loss := self._own_loss(input_ids, mask, labels, count)) is not None:
            return CausalLMOutputWithPast(loss=loss)

        thoughts, apart = None, None
        if self._thinks(input_ids, cached):
            if self.training and self.config.num_sets > 1:
                thoughts, apart = thought_sets.draw(self.sets_for(*self._read(input_ids, new)), labels, count)
            else:
                thoughts = self.soft_thoughts(input_ids, new)
        embeds = self.embed(input_ids, thoughts, new)

        with checkpointing_in_eval_mode(self.writer, self.training and not cached):
            if fast and labels is not None and can_pack(self.writer):
                first_trained = None if self.tunes_backbone else self.slot_id
                loss = packed_loss(self.writer, embeds, input_ids, mask, labels, first_trained, count, row_weights)
                output = CausalLMOutputWithPast(loss=loss)
            else:
                if kwargs.get("position_ids") is None:
                    kwargs["position_ids"] = (mask.long().cumsum(1) - 1).clamp_min(0)[:, cached:].to(embeds.device)
                if labels is not None:
                    kwargs = {"use_cache": bool(cached), **kwargs, "labels": labels}
                output = self.writer(inputs_embeds=embeds, attention_mask=mask.to(embeds.device), **kwargs)
                if labels is not None and row_weights is not None:
                    output.loss = weighted_loss(output.logits, labels, row_weights, count)
        if apart is not None and self.config.contrastive_weight:
            output[0].add_(self.config.contrastive_weight * apart.to(output[0].device))  # the loss comes first
        return output

    def _own_loss(self, input_ids: Tensor, mask: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor | None:
        """The loss, from a method that has a faster way to it."""
        return None

    def training_examples(self, question: str, answer: str | None, rationale: str | None = None) -> list[Example]:
        """One row's example for each stage of training."""
        return [tokenize_example(self.tokenizer, question, answer, rationale)]

    @torch.no_grad()
    def generate(  # type: ignore[override]
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, **kwargs: Any
    ) -> Any:
        """As on any causal LM: the prompt's ids, then the new ones. An option that cannot work is refused."""
        self.require_whole_backbone()
        kwargs["generation_config"] = generation_config
        refuse_unsupported(self.generation_config, kwargs)
        prompt = kwargs.pop("input_ids", None) if inputs is None else inputs
        if prompt is None or prompt.ndim != 2 or not prompt.numel():
            raise ValueError("generate needs `input_ids` of shape [batch, length], which hold the question.")
        mask = kwargs.pop("attention_mask", None)
        if mask is None:
            mask = self.reader.guess_mask(prompt)
        ids, thoughts, cached = prompt, None, _cached_length(kwargs)

        if not self._thoughts_enabled:
            mask = mask * (ids != self.slot_id)
        elif (ids == self.slot_id).any():
            thoughts = self.soft_thoughts(ids, mask)
        elif not self.config.num_thoughts:
            pass
        elif cached:
            raise ValueError("A `cache` (`past_key_values`) needs the whole prompt as input_ids, with its slots.")
        else:
            self._warn_of_plain_prompt()
            thoughts = self._thoughts_for_plain(ids, mask)
            slots = ids.new_full(thoughts.shape[:2], self.slot_id)
            ids, mask = torch.cat([ids, slots], 1), torch.cat([mask, torch.ones_like(slots)], 1)
        check_length(int(mask.sum(1).max()) + 1, self.backbone.config, "backbone")
        if not cached:  # move the padding to the left, where decoding needs it
            order = mask.long().argsort(dim=1, stable=True)
            ids, mask = ids.gather(1, order), mask.gather(1, order)

        embeds = self.embed(ids, thoughts, mask)
        return generate_from_embeds(
            self.writer,
            self.generation_config,
            self.slot_id,
            prompt=prompt,
            ids=ids,
            embeds=embeds,
            mask=mask,
            **kwargs,
        )

    def _warn_of_plain_prompt(self) -> None:
        if not self._warned_of_plain_prompt:
            self._warned_of_plain_prompt = True
            warnings.warn(
                "The prompt has no slots, so all of it is taken as the question and the thoughts go at its end. The "
                "projector was trained on chats: use apply_chat_template, or disable_thoughts() for the bare backbone.",
                stacklevel=4,
            )

    def _thoughts_for_plain(self, input_ids: Tensor, mask: Tensor) -> Tensor:
        questions = [decode(self.tokenizer, row, skip_special_tokens=True) for row in unpadded(input_ids, mask)]
        return self.thoughts_for([question.strip() for question in questions], self.config.num_thoughts)

    def solve(
        self,
        questions: Sequence[str],
        *,
        kind: str | None = None,
        num_chains: int = 1,
        num_thoughts: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        seed: int | None = None,
        progress: bool = False,
        **generation: Any,
    ) -> list[Solution]:
        """Prompt, decode, extract and vote, for each question in order.

        One chain is greedy and several are sampled, unless `do_sample` says otherwise. `batch_size` counts chains.
        `generation` takes the options of `generate`, and `engine="vllm"` with `base_url`.
        """
        if isinstance(questions, str):
            raise TypeError("solve takes a list of questions: model.solve([question]).")
        solver = Solver(self, num_chains, batch_size, **generation)
        count = self.config.num_thoughts if num_thoughts is None else num_thoughts
        if seed is None:
            seed = int(torch.randint(2**62, ())) if solver.settings.do_sample else 0
        prompts = []
        for index, question in enumerate(questions):
            ids = prompt_ids(self.tokenizer, question, count if self._thoughts_enabled else 0)
            prompts.append(solver.prompt(ids, self.deferred_thoughts(ids), (seed, index)))
        finished = solver.run(prompts, [kind or self.config.kind] * len(prompts))
        with self.disable_thoughts() if self.config.num_thoughts and not count else nullcontext():
            solutions = dict(tqdm(finished, total=len(prompts), unit="question", disable=not progress))
        return [solutions[index] for index in range(len(prompts))]

    def deferred_thoughts(self, ids: list[int]) -> partial[Tensor] | None:
        """A function that gives one prompt's sets of thoughts, or None if it has no slots. A bad prompt raises now."""
        if self.slot_id not in ids:
            return None
        (question,), count = self.reader.questions([ids])
        self._check_question(question, count)
        return partial(lambda: self.sets_for([question], count)[0])

    def _check_question(self, question: str, count: int) -> None:
        self.reader.assistant_ids(question, count)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "`generate_batch` takes ids alone and would drop the thoughts. model.solve batches continuously."
        )

    generate_batch = init_continuous_batching

    @torch.no_grad()
    def _calibrate(self) -> None:
        if self.config.num_sets > 1:
            thought_sets.calibrate(self.placeholders, self.assistant, self.reader.assistant_ids(NEUTRAL_TEXT, 0))
        if isinstance(self.projector, ScaledProjector):
            states = [self._assistant_states(question, self.config.num_thoughts) for question in CALIBRATION_QUESTIONS]
            self.projector.calibrate(torch.cat(states).flatten(0, 1), *self._sample_embeddings())

    @torch.no_grad()
    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None = None) -> None:
        """Fit an untrained `fitted` projector to these questions, and start it near their `thoughts`, if given."""
        if self.config.projector_init == "fitted" and len(questions) >= len(CALIBRATION_QUESTIONS):
            assert isinstance(self.projector, FittedProjector)
            states = torch.stack(
                [self._assistant_states(text, self.config.num_thoughts)[0].cpu() for text in questions]
            )
            self.projector.standardise(states)
            if thoughts is not None:
                self.projector.regress(states, thoughts)

    def pause(self) -> Tensor:
        """A thought that says nothing."""
        return self._embed_text(NEUTRAL_TEXT).float().mean(0)

    def _sample_embeddings(self) -> tuple[Tensor, Tensor]:
        """The embedding of a pause, and those of some ordinary tokens."""
        return self.pause(), self._embed_text(" ".join(CALIBRATION_QUESTIONS))

    def _embed_text(self, text: str) -> Tensor:
        return self.embed(torch.tensor([encode(self.tokenizer, text)]), None)[0]


def _cached_length(kwargs: dict[str, Any]) -> int:
    caches = (kwargs.get(name) for name in ("cache", "past_key_values"))  # its name now, and in transformers 5.17
    return next((int(cache.get_seq_length()) for cache in caches if cache is not None), 0)
