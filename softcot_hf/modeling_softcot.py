"""SoftCoT (Xu et al., 2025) as a causal language model. The paper's four steps:

1. The assistant reads [instruction, question, N placeholders].     `assistant_states`, in methods/softcot.py
2. The projector turns its last N hidden states into thoughts.      `AffineProjector.forward`, in methods/projectors.py
3. The thoughts fill the N slots of the backbone's prompt.          `embed`
4. The backbone reads that, and writes a rationale and an answer.   `forward`, `generate` and `solve`

With `tune_frame`, step 3 also adds learned offsets to the prompt's fixed tokens before the question (methods/frame.py).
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
from transformers.utils import ModelOutput
from wrapt import register_post_import_hook

from .checkpoints.pretrained import MODEL_CLASSES, SoftCoTPreTrainedModel
from .checkpoints.saving import refuse_unsaved_weights
from .checkpoints.trainer_patches import patch_trainer
from .configuration_softcot import SoftCoTConfig
from .data.splits import fingerprint
from .engine import generate_from_embeds, refuse_unsupported
from .engine.kept_cache import cache_among, cut_to_prompt, note_inputs
from .engine.loss import checkpointing_copy, weighted_loss
from .engine.prefill import DEFAULT_BUDGET_BYTES
from .engine.prompts import Prompt
from .engine.solver import Solver
from .engine.spans import without_cudnn_attention
from .engine.voting import Solution
from .methods.interface import Inputs
from .methods.noise import with_question_noise
from .methods.slots import checked_thoughts, fill_slots, mask_in_use, read_inputs, read_questions, refuse_too_few_slots
from .methods.thought_queue import ThoughtQueue, build_prompts
from .prompting.examples import HOST_COPIES, Example, Turns, prompts_in, split_chat, tokenize_texts, unpadded
from .scoring import make_scorer
from .upstream import declare_causal_lm, embed_tokens, to_device

# The ids of the models whose thoughts are disabled. Each thread and each asyncio task has its own set.
_DISABLED: ContextVar[frozenset[int]] = ContextVar("models_without_thoughts", default=frozenset())


class SoftCoTForCausalLM(SoftCoTPreTrainedModel, GenerationMixin):
    """A frozen backbone and a trained method, behind the interface of a causal language model.

    Build one with `from_models`, or load one with `from_pretrained` or the Auto classes.
    """

    default_method = "softcot"

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        self._thought_queue = ThoughtQueue()

    @without_cudnn_attention()
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        skip_logits: bool | None = None,
        row_weights: Tensor | None = None,
        thoughts: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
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
            thoughts: `[batch, slots, hidden]`, to use in place of the assistant's.
            num_items_in_batch: What the summed loss is divided by. Default: the number of labels.
            **kwargs: Passed to the backbone.

        Returns:
            The backbone's output.
        """
        if skip_logits is None:
            skip_logits = self.training and num_items_in_batch is not None
        inputs = self._read_inputs(input_ids, attention_mask, labels, kwargs)
        inputs.row_weights, inputs.num_items = row_weights, num_items_in_batch

        # Steps 1 and 2: the assistant reads the questions, and the projector turns its states into thoughts.
        thoughts, penalty = self._thoughts(inputs, thoughts, scores_reply=labels is not None)

        # Step 3: the thoughts fill the slots.
        embeds = self.embed(inputs.input_ids, thoughts, inputs.mask)
        if self.training and (deviation := self.method.question_noise) is not None:
            embeds = with_question_noise(embeds, inputs, self.method.layout, deviation)

        # Step 4: the backbone reads them. If only the loss is wanted, the engine has a faster way to it.
        loss_only = skip_logits and self.thoughts_enabled and not kwargs
        if loss_only and (loss := self.method.fast_loss(inputs, embeds)) is not None:
            output = CausalLMOutputWithPast(loss=loss)
        else:
            output = self._run_backbone(inputs, embeds, kwargs)

        if penalty is not None:
            output[0].add_(penalty.to(output[0].device))  # the loss comes first
        return _with_loss_beside(input_ids, output)

    @torch.compiler.disable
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
            embeds = self.method.frame(embeds, input_ids, attention_mask)
        if attention_mask is not None:
            slots = slots & attention_mask.bool()
        places = to_device(slots.flatten().nonzero()[:, 0], embeds.device)
        return embeds.flatten(0, 1).index_copy(0, places, thoughts.to(embeds).flatten(0, -2)).view_as(embeds)

    @torch.no_grad()
    def generate(  # type: ignore[override]
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        thoughts: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Generate as any causal language model does.

        Args:
            inputs: `[batch, length]`, from the model's chat template. It may be given as `input_ids`.
            generation_config: To use in place of the model's.
            thoughts: `[batch, slots, hidden]`, to use in place of the assistant's.
            **kwargs: As in transformers. An option that would miss the thoughts is refused by name.

        Returns:
            The prompt's ids, then the new ones. If training examples come with their `labels`, as from a
            `Seq2SeqTrainer`, their gold replies are not read, and only the new ids are returned.
        """
        self.require_whole_backbone()
        labels, kwargs["generation_config"] = kwargs.pop("labels", None), generation_config
        refuse_unsupported(self.generation_config, kwargs)
        prompt = kwargs.pop("input_ids", None) if inputs is None else inputs
        prompt, mask = prompts_in(self.tokenizer, prompt, kwargs.pop("attention_mask", None), labels)
        cache, is_continued = cache_among(kwargs), _cached_length(kwargs) > 0

        # Steps 1 to 3, which may change the number of slots.
        ids, mask, thoughts = fill_slots(self.method, prompt, mask, thoughts, self.thoughts_enabled, is_continued)
        embeds = self.embed(ids, thoughts, mask)

        # Step 4: the backbone writes. A cache that the caller has kept may hold another start than this prompt's.
        if cache is not None:
            is_tuned = self.thoughts_enabled and (self.method.frame or self.method.tunes_backbone)
            plain_length = 0 if is_tuned else int((ids != self.slot_id).all(0).cumprod(0).sum())
            cut_to_prompt(cache, self.language_model, embeds, mask, plain_length)
            note_inputs(cache, self.language_model, embeds, mask)
        model = self.for_decoding(self.language_model)
        given = {"prompt": prompt, "ids": ids, "embeds": embeds, "mask": mask}
        output = generate_from_embeds(model, self.generation_config, self.slot_id, **given, **kwargs)
        if cache is None and not isinstance(output, Tensor):
            note_inputs(cache_among(dict(output)), self.language_model, embeds, mask)
        if labels is None:
            return output
        return (output if isinstance(output, Tensor) else output.sequences)[:, prompt.shape[1] :]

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
            num_chains: Chains for each question, at most 10,000. One is greedy and several are sampled, unless
                `do_sample` is given.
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
            A `Solution` for each question, in order. A chain that breaks its `response_format` has an `error`.
        """
        if isinstance(questions, str) or any(isinstance(question, Mapping) for question in questions):
            raise TypeError("solve takes a list of questions or chats: model.solve([question]).")
        count = self.config.num_thoughts if num_thoughts is None else num_thoughts
        bare = not self.thoughts_enabled or bool(self.config.num_thoughts and not count)
        labels = (self.config.labels or []) if constrain_labels else None
        voting: dict[str, Any] = {"min_confidence": min_confidence, "use_verifier": use_verifier}
        constraints: dict[str, Any] = {"labels": labels, "response_format": response_format}
        solver = Solver(self, num_chains, batch_size, bare=bare, **voting, **constraints, **generation)
        scorer = make_scorer(kind or solver.kind, self.config.labels)
        if seed is None:
            seed = int(torch.randint(2**62, ())) if solver.settings.do_sample else 0
        chats = list(map(split_chat, questions))
        prompts = build_prompts(self.method, self._thought_queue, chats, 0 if bare else count)
        jobs = [solver.job(prompt, (seed, index)) for index, prompt in enumerate(prompts)]
        finished = solver.run(jobs, [scorer] * len(jobs))
        finished = tqdm(finished, "Solving", len(jobs), unit="question", disable=not progress)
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
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        rows = unpadded(input_ids, mask_in_use(self.method, input_ids, mask, with_thoughts=True))
        questions, count = read_questions(self.method, rows)
        refuse_too_few_slots(self.method, questions, count)
        return self.method.thoughts(questions, count)[:, 0]

    def prompt_embeds(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Compute all that the backbone reads, which is what an inference engine takes.

        Args:
            input_ids: `[batch, length]`, with slots.
            attention_mask: `[batch, length]`.

        Returns:
            `[batch, length, hidden]`.
        """
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if not torch.equal(mask_in_use(self.method, input_ids, mask, self.thoughts_enabled), mask):
            count = self.config.num_thoughts * self.thoughts_enabled
            raise ValueError(f"Embeddings cannot mask out slots that are not used. Prompt with num_thoughts={count}.")
        has_thoughts = self.thoughts_enabled and (self.method.needs_slots or (input_ids == self.slot_id).any())
        return self.embed(input_ids, self.soft_thoughts(input_ids, mask) if has_thoughts else None, mask)

    @without_cudnn_attention()
    def hidden_states(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """`forward` without the head, for trainers that run the two apart, as trl's do through `model.base_model`."""
        inputs = self._read_inputs(input_ids, attention_mask, None, kwargs)
        thoughts, _ = self._thoughts(inputs, kwargs.pop("thoughts", None), scores_reply=True)
        return self._run_backbone(inputs, self.embed(inputs.input_ids, thoughts, inputs.mask), kwargs, with_head=False)

    def prompt_for(
        self,
        question: str,
        earlier_turns: Turns = (),
        num_thoughts: int | None = None,
        *,
        fixed_slots: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A question's prompt, whose thoughts are computed only when needed. A prompt that cannot work raises now.

        Thoughts that need more slots get them, unless `fixed_slots` is set. `variables` go to the chat template.
        """
        chats = [(question, earlier_turns)]
        return build_prompts(self.method, self._thought_queue, chats, num_thoughts, fixed_slots, variables)[0]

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
        return tokenize_texts(self.tokenizer, self.method.training_texts(question, answer, rationale, earlier_turns))

    @torch.no_grad()
    def cache_prompts(self, examples: Iterable[Mapping[str, Any]], budget_bytes: int = DEFAULT_BUDGET_BYTES) -> None:
        """Before several epochs, compute what is the same in each. `ProjectorTrainer` calls this itself.

        That is the assistant's states and, on a CPU, the frozen backbone's keys and values up to the first slot,
        unless a tuned frame changes them.

        Args:
            examples: The training examples. They replace those of an earlier call, so none frees the memory.
            budget_bytes: The most memory for keys and values, past which they are not kept. Default: 2 GiB.
        """
        rows = (torch.as_tensor(example.get("input_ids", ())).tolist() for example in examples)
        self.method.cache_prompts([ids for ids in rows if self.slot_id in ids], budget_bytes)

    def for_decoding(self, language_model: PreTrainedModel) -> PreTrainedModel:
        """The backbone or its tuned copy, as it writes replies: in int8, if the model was loaded so."""
        return self.method.frozen.quantized(language_model)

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

    @property
    def slot_id(self) -> int:
        return self.layout.slot_id

    @property
    def judges_replies(self) -> bool:
        """Whether the method itself gives each reply a confidence."""
        return self.method.judges_replies

    @torch.compiler.disable
    def _read_inputs(
        self, input_ids: Tensor | None, mask: Tensor | None, labels: Tensor | None, kwargs: dict[str, Any]
    ) -> Inputs:
        """Check a batch, and find its questions. If it is trained on, check the model too, and note the questions."""
        if input_ids is None or kwargs.pop("inputs_embeds", None) is not None:
            raise ValueError("The thoughts come from `input_ids`. For `inputs_embeds`, call model.backbone.")
        self.require_whole_backbone()
        kwargs.pop(HOST_COPIES, None)
        inputs = read_inputs(self.method, input_ids, mask, labels, _cached_length(kwargs), self.thoughts_enabled)
        if torch.is_grad_enabled():  # a loop of the user's own may train in eval mode, and compute its own loss
            refuse_unsaved_weights(self)
        if torch.is_grad_enabled() and self.training:
            self.training_questions.update(fingerprint(question.text) for question in inputs.questions)
        return inputs

    @torch.compiler.disable
    def _thoughts(
        self, inputs: Inputs, given: Tensor | None, scores_reply: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """`[batch, slots, hidden]` if the rows have slots, and any term that the method adds to the loss."""
        if given is not None:
            return checked_thoughts(given, len(inputs.input_ids), inputs.count, self.method.width), None
        if not inputs.count:
            return None, None
        # A reply is scored as in training, where the backbone writes what does not fit in the slots.
        if not (self.training or scores_reply):
            refuse_too_few_slots(self.method, inputs.questions, inputs.count)
        return self.method.thoughts_and_penalty(inputs)

    def _run_backbone(self, inputs: Inputs, embeds: Tensor, kwargs: dict[str, Any], with_head: bool = True) -> Any:
        """Step 4, by the backbone's own `forward`."""
        model = checkpointing_copy(self.language_model) if self.training else self.language_model
        mask = to_device(torch.cat([inputs.cached_mask, inputs.mask], 1), embeds.device)
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = (mask.long().cumsum(1) - 1).clamp_min(0)[:, -embeds.shape[1] :]
        if (labels := inputs.labels) is not None:
            kwargs.setdefault("use_cache", bool(inputs.cached_mask.numel()))
            if inputs.row_weights is None:
                kwargs |= {"labels": to_device(labels, embeds.device), "num_items_in_batch": inputs.num_items}
        output = (model if with_head else model.base_model)(inputs_embeds=embeds, attention_mask=mask, **kwargs)
        cache = cache_among(kwargs | (dict(output) if isinstance(output, Mapping) else {}))
        note_inputs(cache, self.language_model, embeds, inputs.mask, inputs.cached_mask.shape[1])
        if labels is not None and inputs.row_weights is not None:
            return replace(output, loss=weighted_loss(output.logits, labels, inputs.row_weights, inputs.num_items))
        return output


def _with_loss_beside(input_ids: Any, output: Any) -> Any:
    """A Trainer wants the loss on the device where it put the inputs, which the backbone may not be on."""
    if isinstance(output, ModelOutput) and "loss" in output and not input_ids.is_cpu:
        output["loss"] = output["loss"].to(input_ids.device)
    return output


def _cached_length(kwargs: dict[str, Any]) -> int:
    cache = cache_among(kwargs)
    return 0 if cache is None else int(cache.get_seq_length())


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
# Importing the Trainer takes seconds, so that is left to the program that needs one.
register_post_import_hook(patch_trainer, "transformers.trainer")
