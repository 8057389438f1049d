"""SoftCoT (Xu et al., 2025) as a causal language model. The paper's four steps:

1. The assistant reads [instruction, question, N placeholders].     `assistant_states`, in projectors.py
2. The projector turns its last N hidden states into thoughts.      `PlainProjector.forward`, in projectors.py
3. The thoughts fill the N slots of the backbone's prompt.          `embed`
4. The backbone reads that, and writes a rationale and an answer.   `forward`, `generate` and `solve`

With `tune_frame`, step 3 also adds learned offsets to the prompt's fixed tokens before the question (frame.py).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .checkpoints.other_trainers import refuse_unfitted_probes
from .checkpoints.pretrained import MODEL_CLASSES
from .configuration_softcot import SoftCoTConfig
from .data.splits import fingerprint
from .data.tokenizing import example_text
from .engine import generate_from_embeds, refuse_unsupported
from .engine.architectures import can_pack
from .engine.int8 import int8_copy
from .engine.loss import checkpointing_in_eval_mode, packed_loss, weighted_loss
from .engine.prefill import DEFAULT_BUDGET_BYTES, cache_prompts
from .engine.solver import Solver
from .engine.spans import without_cudnn_attention
from .engine.voting import Solution
from .methods.interface import Question
from .prompting.examples import HOST_COPIES, IGNORED, Example, ExampleText, Turns, split_chat, tokenize_texts
from .prompting.reader import check_length
from .scoring import make_scorer
from .slots import SlottedModel
from .upstream import cached_length, declare_causal_lm, embed_tokens, input_device, on_host, to_device

# The ids of the models whose thoughts are disabled. Each thread and each asyncio task has its own set.
_DISABLED: ContextVar[frozenset[int]] = ContextVar("models_without_thoughts", default=frozenset())


class SoftCoTForCausalLM(SlottedModel, GenerationMixin):
    """A frozen backbone and a trained method, behind the interface of a causal language model.

    Build one with `from_models`, or load one with `from_pretrained` or the Auto classes.
    """

    default_method = "softcot"

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        self._cached_prompts: dict[tuple[torch.dtype, torch.device], Any] = {}

    def embed(
        self, input_ids: Tensor, thoughts: Tensor | None, attention_mask: Tensor | None = None, framed: bool = True
    ) -> Tensor:
        """Step 3: the backbone's embeddings, `[batch, length, hidden]`, with `thoughts` in the slots' places.

        A prompt that has thoughts also gets the offsets of any tuned frame, unless `framed` is False.
        """
        slots = input_ids == self.slot_id
        # The slot has no row in the embedding table, so any id stands in for the look-up.
        embeds = embed_tokens(self.language_model, input_ids.masked_fill(slots, 0))
        if thoughts is None:
            return embeds
        if self.method.frame and framed:
            embeds = self.method.frame(embeds, input_ids, attention_mask, self.slot_id)
        if attention_mask is not None:
            slots = slots & attention_mask.bool()
        places = to_device(slots.flatten().nonzero()[:, 0], embeds.device)
        return embeds.flatten(0, 1).index_copy(0, places, thoughts.to(embeds).flatten(0, -2)).view_as(embeds)

    @without_cudnn_attention()
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        skip_logits: bool | None = None,
        row_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Run the backbone with the thoughts in their slots.

        Args:
            input_ids: `[batch, length]`, from the model's tokenizer.
            attention_mask: `[batch, length]`. It also covers any cached tokens.
            labels: `[batch, length]`, with -100 where there is no loss.
            skip_logits: Allow a faster way to the same loss and gradients, which gives no logits. Default: only in a
                training step of the `Trainer`.
            row_weights: `[batch]`, which multiplies each row's share of the loss.
            **kwargs: Passed to the backbone.

        Returns:
            The backbone's output.
        """
        if input_ids is None or kwargs.pop("inputs_embeds", None) is not None:
            raise ValueError("The thoughts come from `input_ids`. For `inputs_embeds`, call model.backbone.")
        cached, num_items = cached_length(kwargs), kwargs.get("num_items_in_batch")
        kwargs.pop(HOST_COPIES, None)
        self.require_whole_backbone()
        if skip_logits is None:
            skip_logits = self.training and "num_items_in_batch" in kwargs
        loss_only = skip_logits and self.thoughts_enabled and set(kwargs) <= {"num_items_in_batch"}
        if packs := loss_only and labels is not None and can_pack(self.language_model):
            input_ids, labels = on_host(input_ids), on_host(labels)  # where the rows are taken apart
            attention_mask = None if attention_mask is None else on_host(attention_mask)
        mask, labels = self._mask_and_labels(input_ids, attention_mask, labels, cached)
        new = mask[:, cached:]

        # Steps 1 and 2: from the questions to their thoughts.
        thoughts = extra_loss = None
        if self._takes_thoughts(input_ids, cached):
            questions, count = self._read_to_learn(input_ids, new, labels)
            if loss_only and labels is not None and row_weights is None:
                loss = self.method.fast_loss(input_ids, mask, labels, count, num_items)
                if loss is not None:
                    return CausalLMOutputWithPast(loss=loss)
            thoughts, extra_loss = self._thoughts(questions, count, labels, num_items, scores_reply=labels is not None)

        # Step 3: the thoughts fill the slots.
        embeds = self.embed(input_ids, thoughts, new)

        # Step 4: the backbone reads them. The engine has a faster way to the same loss and gradients.
        if packs and labels is not None:
            output = self._packed_loss(embeds, input_ids, mask, labels, num_items, row_weights)
        else:
            if labels is not None:
                kwargs = {"use_cache": bool(cached), **kwargs, "labels": labels if row_weights is None else None}
            with checkpointing_in_eval_mode(self.language_model, self.training and not cached) as backbone:
                output = backbone(**_backbone_inputs(embeds, mask, kwargs))
            if labels is not None and row_weights is not None:
                output = replace(output, loss=weighted_loss(output.logits, labels, row_weights, num_items))
        if extra_loss is not None:
            output[0].add_(extra_loss.to(output[0].device))  # the loss comes first
        return output

    def hidden_states(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """`forward` without the head. `model.base_model` calls this, for trainers that run the two apart, as trl's do.

        Args:
            input_ids: As for `forward`.
            attention_mask: As for `forward`.
            **kwargs: Passed to the backbone's body.

        Returns:
            The body's output, whose `last_hidden_state` is what `get_output_embeddings()` reads.
        """
        self.require_whole_backbone()
        cached, thoughts = cached_length(kwargs), None
        mask, _ = self._mask_and_labels(input_ids, attention_mask, None, cached)
        if self._takes_thoughts(input_ids, cached):
            thoughts, _ = self._thoughts(*self._read_to_learn(input_ids, mask[:, cached:], None), scores_reply=True)
        embeds = self.embed(input_ids, thoughts, mask[:, cached:])
        with checkpointing_in_eval_mode(self.language_model, self.training and not cached) as backbone:
            return backbone.base_model(**_backbone_inputs(embeds, mask, kwargs))

    @torch.no_grad()
    def generate(  # type: ignore[override]
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, **kwargs: Any
    ) -> Any:
        """Generate as any causal language model does.

        Args:
            inputs: `[batch, length]`, from the model's chat template. It may be given as `input_ids`.
            generation_config: To use in place of the model's.
            **kwargs: As in transformers. An option that would miss the thoughts is refused by name.

        Returns:
            The prompt's ids, then the new ones.
        """
        self.require_whole_backbone()
        kwargs["generation_config"] = generation_config
        refuse_unsupported(self.generation_config, kwargs)
        prompt = kwargs.pop("input_ids", None) if inputs is None else inputs
        if prompt is None or prompt.ndim != 2 or not prompt.numel():
            raise ValueError("generate needs `input_ids` of shape [batch, length], which hold the question.")
        mask = kwargs.pop("attention_mask", None)
        if mask is None:
            mask = self.reader.guess_mask(prompt)
        ids, thoughts, cached = prompt, None, cached_length(kwargs)
        if not self.thoughts_enabled:
            mask = mask * (ids != self.slot_id)
        check_length(int(mask.sum(1).max()) + 1, self.backbone.config, "backbone")

        if self.thoughts_enabled and (ids == self.slot_id).any():
            if cached:
                thoughts = self.soft_thoughts(ids, mask)
            else:
                ids, mask, thoughts = self._thoughts_with_room(ids, mask, *self._read(ids, mask))
        elif self.thoughts_enabled and self.config.num_thoughts:
            if cached:
                raise ValueError("A `cache` (`past_key_values`) needs the whole prompt as input_ids, with its slots.")
            questions = self._read_plain_prompts(ids, mask)
            slots = ids.new_full((len(ids), self.config.num_thoughts + self.method.num_markers), self.slot_id)
            ids, mask = torch.cat([ids, slots], 1), torch.cat([mask, torch.ones_like(slots)], 1)
            ids, mask, thoughts = self._thoughts_with_room(ids, mask, questions, slots.shape[1])
        if not cached:  # move the padding to the left, where decoding needs it
            order = mask.long().argsort(dim=1, stable=True)
            ids, mask = ids.gather(1, order), mask.gather(1, order)

        given = {"prompt": prompt, "ids": ids, "embeds": self.embed(ids, thoughts, mask), "mask": mask}
        return generate_from_embeds(
            self.for_decoding(self.language_model), self.generation_config, self.slot_id, **given, **kwargs
        )

    def solve(
        self,
        questions: Sequence[str | Sequence[Mapping[str, Any]]],
        *,
        kind: str | None = None,
        num_chains: int = 1,
        min_confidence: float | None = None,
        use_verifier: bool = True,
        num_thoughts: int | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        progress: bool = False,
        constrain_labels: bool = False,
        response_format: Mapping[str, Any] | None = None,
        **generation: Any,
    ) -> list[Solution]:
        """Answer many questions by the fast path: prompt, decode, extract the answers, and vote.

        Args:
            questions: Each is a string, or a chat that ends with the user's turn.
            kind: The kind of answer to extract. Default: the model's.
            num_chains: Chains for each question. One is greedy and several are sampled, unless `do_sample` is given.
            min_confidence: Draw 1, 2, 4, ... chains, up to `num_chains`, until the answer has this confidence.
            use_verifier: Weight the vote by the model's verifier, if it has one. False takes a plain vote.
            num_thoughts: Default: the model's. 0 runs the bare backbone.
            batch_size: Chains written at once, halved if memory runs out. Default: 64, or what a GPU's memory holds.
            seed: For sampling. Default: drawn from torch's generator.
            progress: Show a progress bar.
            constrain_labels: Allow no reply but one of the model's labels.
            response_format: Allow no reply but JSON, as in OpenAI's API: `{"type": "json_object"}`, or
                `{"type": "json_schema", "json_schema": {"schema": ...}}`. The kind is then `json` by default.
            **generation: The options of `generate`. Also `engine="vllm"` with `base_url`, `presence_penalty`,
                `frequency_penalty`, and `penalize_prompt=False` to apply the repetition penalty to new tokens alone.

        Returns:
            A `Solution` for each question, in order.
        """
        if isinstance(questions, str) or any(isinstance(question, Mapping) for question in questions):
            raise TypeError("solve takes a list of questions or chats: model.solve([question]).")
        count = self.config.num_thoughts if num_thoughts is None else num_thoughts
        bare = not self.thoughts_enabled or bool(self.config.num_thoughts and not count)
        labels = (self.config.labels or []) if constrain_labels else None
        generation |= {
            "min_confidence": min_confidence,
            "use_verifier": use_verifier,
            "response_format": response_format,
        }
        solver = Solver(self, num_chains, batch_size, bare=bare, labels=labels, **generation)
        scorer = make_scorer(kind or solver.kind, self.config.labels)
        if seed is None:
            seed = int(torch.randint(2**62, ())) if solver.settings.do_sample else 0
        prompts = self._prompts_for(list(map(split_chat, questions)), 0 if bare else count)
        jobs = [solver.job(prompt, (seed, index)) for index, prompt in enumerate(prompts)]
        finished = tqdm(
            solver.run(jobs, [scorer] * len(jobs)), "Solving", len(jobs), unit="question", disable=not progress
        )
        return [solution for _, solution in sorted(finished, key=lambda pair: pair[0])]

    @contextmanager
    def disable_thoughts(self) -> Iterator[None]:
        """Run the bare backbone, with any slots masked out. Other threads that use this model are not affected."""
        token = _DISABLED.set(_DISABLED.get() | {id(self)})
        try:
            yield
        finally:
            _DISABLED.reset(token)

    def soft_thoughts(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Compute the thoughts for a batch of prompts.

        Args:
            input_ids: `[batch, length]`, with slots.
            attention_mask: `[batch, length]`.

        Returns:
            `[batch, slots, hidden]`.
        """
        questions, count = self._read(input_ids, attention_mask)
        return self.method.thoughts(self._refuse_too_few_slots(questions, count), count)[:, 0]

    def prompt_embeds(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Compute all that the backbone reads, which is what an inference engine takes.

        Args:
            input_ids: `[batch, length]`, with slots.
            attention_mask: `[batch, length]`.

        Returns:
            `[batch, length, hidden]`.
        """
        if self._takes_thoughts(input_ids):
            return self.embed(input_ids, self.soft_thoughts(input_ids, attention_mask), attention_mask)
        if (input_ids == self.slot_id).any():
            raise ValueError("With thoughts disabled, embeddings cannot mask out slots. Prompt with num_thoughts=0.")
        return self.embed(input_ids, None)

    def training_examples(
        self, question: str, answer: str | None, rationale: str | None = None, *, earlier_turns: Turns = ()
    ) -> list[Example]:
        """Tokenize one row for each stage of training. Only Coconut has more than one.

        Args:
            question: The last user turn.
            answer: The gold answer, which is written as suits the model's kind. With None, `rationale` is the reply.
            rationale: The reasoning that comes before the answer.
            earlier_turns: The system prompt and the turns before the question.

        Returns:
            What `tokenize_example` gives, for each stage.
        """
        return tokenize_texts(self.tokenizer, self.training_texts(question, answer, rationale, earlier_turns))

    def training_texts(
        self, question: str, answer: str | None, rationale: str | None, earlier_turns: Turns, end: int | None = None
    ) -> list[ExampleText]:
        """What `training_examples` tokenizes."""
        if taught := self.method.reply_to_teach(question, earlier_turns or (), str(answer or rationale or "")):
            answer, rationale = (taught, rationale) if answer and rationale else (None, taught)
        stages, shared = self.method.curriculum(answer, rationale), (earlier_turns, self.config.kind, end)
        return [example_text(self.tokenizer, question, answer, text, count, *shared) for count, text in stages]

    @torch.no_grad()
    def cache_prompts(self, examples: Iterable[Mapping[str, Any]], budget_bytes: int = DEFAULT_BUDGET_BYTES) -> None:
        """Before several epochs, compute what is the same in each. `ProjectorTrainer` calls this itself.

        That is the assistant's states and, on a CPU, the frozen backbone's keys and values up to the first slot,
        unless a tuned frame changes them.

        Args:
            examples: The training examples. They replace those of an earlier call, so none frees the memory.
            budget_bytes: The most memory for keys and values, past which they are not kept. Default: 2 GiB.
        """
        self._cached_prompts = {}
        rows = [
            ids
            for example in examples
            if self.slot_id in (ids := torch.as_tensor(example.get("input_ids", ())).tolist())
        ]
        if rows and self.language_model is self.backbone:
            questions = [self.reader.questions([ids])[0][0] for ids in rows]
            self.method.read_ahead(questions, rows[0].count(self.slot_id))
            if input_device(self.backbone).type == "cpu" and can_pack(self.backbone) and not self.method.frame:
                prompts = cache_prompts(self.backbone, [ids[: ids.index(self.slot_id)] for ids in rows], budget_bytes)
                self._cached_prompts = {(self.dtype, input_device(self.backbone)): prompts}

    def for_decoding(self, language_model: PreTrainedModel) -> PreTrainedModel:
        """The backbone or its tuned copy, as it writes replies: in int8, if the model was loaded so."""
        return int8_copy(language_model) if self.quantization else language_model

    def require_whole_backbone(self) -> None:
        if not self.backbone.can_generate():
            raise ValueError('This model was loaded with embeddings_only=True, so it decodes only by engine="vllm".')

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "`generate_batch` takes ids alone and would drop the thoughts. model.solve batches continuously."
        )

    generate_batch = init_continuous_batching

    @property
    def thoughts_enabled(self) -> bool:
        return id(self) not in _DISABLED.get()

    @property
    def language_model(self) -> PreTrainedModel:
        """The language model that reads the prompt and writes the reply: the backbone, or a tuned copy of it."""
        return self.method.language_model if self.thoughts_enabled else self.backbone

    def _mask_and_labels(
        self, input_ids: Tensor, mask: Tensor | None, labels: Tensor | None, cached: int
    ) -> tuple[Tensor, Tensor | None]:
        """Check a batch. Its mask leaves out disabled slots, and its labels leave out slots and padding."""
        shape, slots = (len(input_ids), cached + input_ids.shape[1]), input_ids == self.slot_id
        mask = input_ids.new_ones(shape) if mask is None else mask
        if mask.shape != shape:
            raise ValueError("attention_mask must be [batch, length], and cover any cached tokens too.")
        if not self.thoughts_enabled:
            mask = torch.cat([mask[:, :cached], mask[:, cached:] * ~slots], 1)
        check_length(int(mask.sum(1).max()), self.backbone.config, "backbone")
        if labels is not None:
            padding = mask[:, cached:] == 0  # it neither predicts nor is predicted
            labels = labels.masked_fill(slots | padding | padding.roll(1, 1), IGNORED)
        return mask, labels

    def _packed_loss(
        self, embeds: Tensor, ids: Tensor, mask: Tensor, labels: Tensor, num_items: Any, row_weights: Tensor | None
    ) -> CausalLMOutputWithPast:
        model, known = self.language_model, self._cached_prompts.get((self.dtype, embeds.device))
        # In a frozen backbone with no tuned frame, nothing before the first slot needs gradients.
        first_trained = self.slot_id if model is self.backbone and not self.method.frame else None
        loss = packed_loss(model, embeds, ids, mask, labels, first_trained, num_items, row_weights, known)
        return CausalLMOutputWithPast(loss=loss)

    def _takes_thoughts(self, input_ids: Tensor, cached: int = 0) -> bool:
        """Whether this input gets thoughts. If the method needs them it must, unless it continues a cache."""
        required = self.method.needs_slots and not cached
        return self.thoughts_enabled and (required or bool((input_ids == self.slot_id).any()))

    def _read_to_learn(self, ids: Tensor, mask: Tensor, labels: Tensor | None) -> tuple[Sequence[Question], int]:
        questions, count = self._read(ids, mask)
        if self.training and torch.is_grad_enabled():
            refuse_unfitted_probes(self, labels)
            self.training_questions.update(fingerprint(question.text) for question in questions)
        return questions, count

    def _thoughts(
        self,
        questions: Sequence[Question],
        count: int,
        labels: Tensor | None = None,
        num_items: Any = None,
        *,
        scores_reply: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`[batch, count, hidden]`, and any term that the method adds to the loss."""
        if self.training:
            thoughts, extra_loss = self.method.training_thoughts(questions, count, labels, num_items)
        else:  # a reply is scored as in training, where the backbone writes what does not fit in the slots
            questions = questions if scores_reply else self._refuse_too_few_slots(questions, count)
            thoughts, extra_loss = self.method.thoughts(questions, count)[:, 0], None
        if self.is_untrained and thoughts.requires_grad:  # a forward pass alone teaches nothing
            thoughts.register_hook(lambda _: setattr(self, "is_untrained", False))
        return thoughts, extra_loss


def _backbone_inputs(embeds: Tensor, mask: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = (mask.long().cumsum(1) - 1).clamp_min(0)[:, -embeds.shape[1] :].to(embeds.device)
    return {"inputs_embeds": embeds, "attention_mask": mask.to(embeds.device), **kwargs}


class PromptTuningForCausalLM(SoftCoTForCausalLM):
    """The class of a model whose method is `prompt-tuning`."""

    default_method = "prompt-tuning"


class LoRAForCausalLM(SoftCoTForCausalLM):
    """The class of a model whose method is `lora`."""

    default_method = "lora"


class CoconutForCausalLM(SoftCoTForCausalLM):
    """The class of a model whose method is `coconut`."""

    default_method = "coconut"


AutoConfig.register(SoftCoTConfig.model_type, SoftCoTConfig, exist_ok=True)
AutoModel.register(SoftCoTConfig, SoftCoTForCausalLM, exist_ok=True)
AutoModelForCausalLM.register(SoftCoTConfig, SoftCoTForCausalLM, exist_ok=True)
for _method, _class in MODEL_CLASSES.items():
    declare_causal_lm(SoftCoTConfig.model_type if _class is SoftCoTForCausalLM else f"softcot-{_method}", _class)
