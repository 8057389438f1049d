"""The served models, which turn a chat request into work for an engine."""

import copy
import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

from ..configuration_softcot import SoftCoTConfig
from ..engine import Engine, open_engine, portable_defaults
from ..engine.constraints import vocabulary
from ..engine.json_schema import SchemaError
from ..engine.prompts import Prompt
from ..engine.solver import Solver, Vote, decoding_model
from ..modeling_softcot import SoftCoTForCausalLM
from ..prompting.examples import ReplyDecoder, Turns, prompt_text, split_chat
from ..prompting.layout import PromptLayout
from ..prompting.reader import PromptTooLongError
from ..prompting.template import chat_text, decode, escape, special_tokens, template_of
from ..scoring import make_scorer
from ..utils.limits import check_text
from ..utils.thinking import THINKING_BLOCKS, after_thinking
from .options import MOST_NEW_TOKENS, ServingOptions
from .protocol import ApiError, ChatRequest, as_api_error, refuse_long_text

_SOLVERS_KEPT = 16


def model_id(name: str) -> str:
    """Return the id that a model is served under: its folder's name, or its repo id."""
    path = os.path.expanduser(name)
    return os.path.basename(os.path.abspath(path)) if os.path.isdir(path) or os.path.isabs(path) else name


def check_ids(ids: Sequence[str]) -> None:
    for name in ids:
        if ids.count(name) > 1:
            raise ValueError(
                f"Two models would be served as {name!r}. An id is a folder's name, and the backbone has one too, so "
                "rename a folder or link to it under another name."
            )


class BareBackbone:
    """A model's backbone as its makers prompt it, with none of the model's instruction, system prompt or thoughts."""

    verifier, judges_replies = None, False

    def __init__(self, model: SoftCoTForCausalLM) -> None:
        frozen = model.frozen["backbone"]
        self.config, self.slot_id = copy.deepcopy(model.config), model.slot_id
        self.config.update({"kind": "text", "labels": None, "sampling_temperature": None})
        self.backbone = self.language_model = model.backbone
        self.embed = model.embed
        self.require_whole_backbone, self.for_decoding = model.require_whole_backbone, model.for_decoding
        defaults = getattr(model.backbone, "generation_config", None) or frozen.generation_config()
        self.generation_config = portable_defaults(defaults)
        self.generation_config.eos_token_id = model.config.eos_token_id  # this includes the template's end of turn
        self.tokenizer = tokenizer = frozen.tokenizer()
        self._template = template_of(tokenizer)
        self._escaped = PromptLayout(tokenizer, SoftCoTConfig(num_thoughts=0)).escaped

    def prompt_text(self, question: str, earlier_turns: Turns, variables: Mapping[str, Any]) -> str:
        chat = [*earlier_turns, {"role": "user", "content": question}]
        chat = [turn | {"content": escape(turn["content"], self._escaped)} for turn in chat]
        return chat_text(self.tokenizer, chat, chat_template=self._template, **variables)

    def prompt_for(self, question: str, earlier_turns: Turns, *, variables: Mapping[str, Any]) -> Prompt:
        text = self.prompt_text(question, earlier_turns, variables)
        return Prompt.of_text(self.tokenizer, text, earlier_turns, variables)


Servable = SoftCoTForCausalLM | BareBackbone


class ServedModel:
    """A model under its id, with the engine that writes for it."""

    def __init__(self, name: str, model: Servable, engine: Engine, options: ServingOptions) -> None:
        self.name, self.model, self.engine, self.options = name, model, engine, options
        self.decode, self._specials = ReplyDecoder(model.tokenizer), special_tokens(model.tokenizer)
        # Requests with the same options share their settings, so that the engine samples for them together.
        self._solver = lru_cache(_SOLVERS_KEPT)(self._new_solver)
        self._most_tokens = options.max_new_tokens or max(model.generation_config.max_new_tokens or 0, MOST_NEW_TOKENS)
        self._scorer = cache(partial(make_scorer, labels=model.config.labels))
        self.end_ids = self._new_solver().settings.end_ids

    def prepare(self, request: ChatRequest) -> Vote:
        """Tokenize and check a request. This touches no engine's state, so any thread may call it."""
        limit = self.options.max_prompt_tokens
        try:
            options = request.generation()
            if request.n > 1 and self.options.engine == "vllm":  # these chains take no vote
                options["use_verifier"] = False
            solver = self._solver(request.constrain_labels, **options)
            solver.check_stops(request.stop)
            prompt = self._prompt(request)
            if len(prompt.ids) > limit:
                raise PromptTooLongError(f"The prompt has {len(prompt.ids)} tokens, and the limit is {limit}.")
            seed = secrets.randbits(62) if request.seed is None else request.seed
            job = solver.job(prompt, (seed, 0))  # as for the first question of `solve`
        except (PromptTooLongError, SchemaError) as error:
            raise as_api_error(error) from error
        except ValueError as error:
            raise ApiError(400, str(error)) from error
        for part in job.requests:
            part.max_new_tokens = min(part.max_new_tokens, self._most_tokens)
            part.top_scores = request.top_logprobs if request.logprobs else None
        if request.logprobs:
            self.spelling(0)  # whose first call is slow, and would hold up the engine's thread
        return Vote(solver, job, self._scorer(solver.kind))

    def spelling(self, token: int) -> dict[str, Any]:
        """A token as `logprobs` shows it. It may be part of a character, so any known bytes come too."""
        if (tokens := vocabulary(self.model.tokenizer, self.end_ids)) is None:
            return {"token": decode(self.model.tokenizer, [token]), "bytes": None}
        written = tokens.decode_bytes([token])
        return {"token": written.decode(errors="replace"), "bytes": list(written)}

    def _prompt(self, request: ChatRequest) -> Prompt:
        chat, tokenizer, limit = request.chat(), self.model.tokenizer, self.options.max_prompt_tokens
        start, variables = chat.pop()["content"] if request.continues else "", request.variables(self._specials)
        question, turns = split_chat(chat)
        if request.is_long():
            if isinstance(self.model, BareBackbone):
                text = self.model.prompt_text(question, turns, variables)
            else:
                text = prompt_text(tokenizer, question, None, turns, variables)
            refuse_long_text(tokenizer, text + start, limit)
        prompt = self.model.prompt_for(question, turns, variables=variables)
        if not start:
            return prompt
        check_text(start, "the last turn")
        # Templates trim a turn, so the space at its end is put back. Thinking that it leaves open goes on.
        (ids,) = prompt.written(tokenizer, [start], start[len(start.rstrip()) :])
        thinking = next((marker for marker in THINKING_BLOCKS if start.startswith(marker)), "")
        return replace(prompt.begun(ids, thinking if after_thinking(start) is None else ""), confidence=None)

    def _new_solver(self, constrain_labels: bool = False, written_format: str = "null", **generation: Any) -> Solver:
        labels = self.model.config.labels if constrain_labels else None
        if constrain_labels and not labels:
            raise ApiError(400, f"constrain_labels needs labels, and {self.name} has none.", "constrain_labels")
        if self.options.repetition_penalty is not None:
            generation.setdefault("repetition_penalty", self.options.repetition_penalty)
        generation["response_format"] = json.loads(written_format)  # as text, it can be a key of the cache
        return Solver(self.model, engine=self.engine, labels=labels, **generation)


def served_models(models: Mapping[str, SoftCoTForCausalLM], options: ServingOptions) -> dict[str, ServedModel]:
    """Return the models and their bare backbone by id. Those that leave its weights alone share one engine."""
    if not models:
        raise ValueError("Give at least one model to serve.")
    first = next(iter(models.values()))
    backbone_name = first.config.backbone_name_or_path
    check_ids([*models, bare_id := model_id(backbone_name or "backbone")])
    offered: dict[str, Servable] = {**models, bare_id: BareBackbone(first)}
    arguments = options.batch_size, options.engine, options.base_url, backbone_name
    engine_for = cache(lambda language_model: open_engine(language_model, *arguments))
    served = {}
    for name, model in offered.items():
        if model.backbone is not first.backbone:
            raise ValueError(f"The models must share one loaded backbone. Load {name} with backbone=other.backbone.")
        try:
            engine = engine_for(decoding_model(model, model.language_model, options.engine))
            served[name] = ServedModel(name, model, engine, options)
        except ValueError as error:
            raise ValueError(f"{name} cannot be served. {error}") from error
    return served
