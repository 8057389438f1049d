"""The chat request and the errors, in the format of OpenAI's API."""

import inspect
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from transformers import PreTrainedTokenizerBase

from ..engine.constraints import UnconstrainedReplyError
from ..engine.json_schema import SchemaError
from ..prompting.reader import PromptTooLongError
from ..prompting.template import check_variable, encode, escape
from ..utils.limits import check_text

CLIENT_LEFT = 499  # the status that nginx logs for it
# Tokenizing takes hundreds of bytes of memory for each character, which matters for texts longer than this.
LONG_CHARACTERS = 2**14
# Cutting a text changes only the tokens next to the cut. The longest token splits into far fewer than this many.
_SPARE_TOKENS = 1024
# These options are refused unless they have one of these values, which ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {"logit_bias": [{}], "modalities": [["text"]], "store": [False]}
_CALL_CHOICES = ("tool_choice", "function_call")  # the reply is text, which these allow unless they require a call
_NO_EFFECT = {
    *("user", "metadata", "safety_identifier", "service_tier", "verbosity"),
    *("tools", "functions", "parallel_tool_calls", *_CALL_CHOICES),
}
# Whoever could set these would write the prompt, or run a template of their own.
_NOT_VARIABLES = tuple(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
_LOWEST_TEMPERATURE = 1e-5  # dividing by less could overflow
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 502: "server_error"}


class ApiError(Exception):
    """A refusal or failure that the client is told of."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def as_api_error(error: Exception) -> ApiError:
    """Return what a client may know of a failure. Its details can name files and hosts, so they go only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), "messages", "context_length_exceeded")
    if isinstance(error, SchemaError):
        return ApiError(400, str(error), "response_format")
    if isinstance(error, UnconstrainedReplyError):
        return ApiError(502, str(error))
    if isinstance(error, ConnectionError):
        return ApiError(502, "The vLLM server behind this one failed. This server's log has the cause.")
    return ApiError(500, "The server failed to answer this request. Its log has the cause.")


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'Each part must be {{"type": "text", "text": "..."}}, and one has the type {kind!r:.40}')
    return "".join(part["text"] for part in content)


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _limit_messages(messages: Any, info: ValidationInfo) -> Any:
    """Refuse more messages than the limit on tokens. Each takes at least one, and so many would be slow to validate."""
    if isinstance(messages, list) and info.context and len(messages) > (limit := info.context["max_prompt_tokens"]):
        raise as_api_error(PromptTooLongError(f"The prompt has more messages than the limit of {limit} tokens."))
    return messages


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_text_parts)] = ""
    tool_calls: Any = None
    function_call: Any = None

    @model_validator(mode="after")
    def _calls_nothing(self) -> Self:
        if self.tool_calls or self.function_call:
            raise ValueError("This server does not support tool_calls or function_call")
        return self


class StreamOptions(_Strict):
    include_usage: bool = False


class ChatRequest(_Strict):
    """The body of `/v1/chat/completions`."""

    model_config = ConfigDict(extra="allow")

    model: str
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), BeforeValidator(_limit_messages)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(_as_list),
    ] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # These are not OpenAI's.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    ignore_eos: bool = False
    chat_template_kwargs: dict[str, bool | int | float | str | None] = Field({}, max_length=32)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    constrain_labels: bool = False
    num_chains: int = Field(1, ge=1)
    min_confidence: float | None = Field(None, ge=0, le=1)
    use_verifier: bool = True

    @property
    def votes(self) -> bool:
        """Whether its chains vote, and the winner is its one choice."""
        return self.num_chains > 1 or self.min_confidence is not None

    @classmethod
    def read(cls, body: bytes | bytearray, max_prompt_tokens: int) -> Self:
        """Parse a body, or raise an `ApiError` that names the first field that cannot work."""
        try:
            request = cls.model_validate_json(body, context={"max_prompt_tokens": max_prompt_tokens})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"])) or None
            message = f"{field or 'The body'}: {first['msg'].removeprefix('Value error, ')}."
            raise ApiError(400, message, field) from None
        extra = request.model_extra or {}
        for name, value in extra.items():
            if not (name in _NO_EFFECT or name.startswith("prompt_cache_") or value in _NEUTRAL.get(name, ())):
                message = f"This server does not support {name:.80}. Leave it out."
                raise ApiError(400, message, name[:80], "unsupported_parameter")
        for name in _CALL_CHOICES:
            if extra.get(name, "auto") not in ("auto", "none"):
                raise ApiError(400, f"This server calls no tools, so {name} must be auto or none.", name)
        request._check_together()
        extra.clear()  # once parsed, `metadata` can be many times the size of the body, and a request may wait long
        return request

    @property
    def continues(self) -> bool:
        """Whether the last turn is the start of the reply."""
        return self.messages[-1].role == "assistant"

    def _check_together(self) -> None:
        constraint = "constrain_labels" if self.constrain_labels else "response_format"
        is_json = (self.response_format or {}).get("type", "text") != "text"
        is_constrained = self.constrain_labels or is_json
        in_vote, last_turn = "A vote gives one whole chain", f"The last turn is the {self.messages[-1].role}'s"
        clashes = [
            ("n", self.votes and self.n > 1, in_vote),
            ("stop", self.votes and self.stop, in_vote),
            ("logprobs", self.votes and self.logprobs, in_vote),
            ("top_logprobs", self.top_logprobs and not self.logprobs, "logprobs is not true"),
            ("num_chains", self.continues and self.votes, last_turn),
            (constraint, self.continues and is_constrained, last_turn),
            ("add_generation_prompt", self.add_generation_prompt is self.continues, last_turn),
            ("continue_final_message", self.continue_final_message is (not self.continues), last_turn),
            ("ignore_eos", is_constrained and self.ignore_eos, f"{constraint} ends the reply"),
            ("stop", is_json and self.stop, "A stop string could cut the JSON short"),
        ]
        for name, clashes_here, reason in clashes:
            if clashes_here:
                raise ApiError(400, f"{reason}, so this value of {name} cannot go with it.", name)

    def variables(self, escaped: Sequence[str]) -> dict[str, Any]:
        """Those of the chat template. As in a message, the texts in `escaped` stay text."""
        variables: dict[str, Any] = {}
        if self.reasoning_effort == "none":
            variables = {"enable_thinking": False, "thinking": False}
        elif self.reasoning_effort:
            variables = {"reasoning_effort": self.reasoning_effort}
        for name, value in self.chat_template_kwargs.items():
            check_variable(name, _NOT_VARIABLES)
            if name == "tuned" and value is not True:
                raise ValueError(
                    "Only an export takes `tuned`. Here, name the backbone as the `model`: see /v1/models."
                )
            if isinstance(value, str):
                check_text(value, f"chat_template_kwargs.{name}")
            if value is not None:
                variables[name] = escape(value, escaped) if isinstance(value, str) else value
        return variables

    def is_long(self) -> bool:
        """Whether tokenizing the messages could take much memory."""
        texts = (*(message.content for message in self.messages), *map(str, self.chat_template_kwargs.values()))
        return sum(map(len, texts)) > LONG_CHARACTERS

    def chat(self) -> list[dict[str, str]]:
        """Return the messages as chat templates take them. Few templates know the developer role."""
        return [{"role": m.role.replace("developer", "system"), "content": m.content} for m in self.messages]

    def generation(self) -> dict[str, Any]:
        """Return the options for `Solver`. With no temperature, it is greedy unless asked to sample."""
        num_chains = max(self.n, self.num_chains)
        if self.temperature is None:
            sample = num_chains > 1 or (self.top_k or 0) > 0 or bool(self.min_p) or self.top_p not in (None, 1)
        else:
            sample = self.temperature >= _LOWEST_TEMPERATURE
        options: dict[str, Any] = {"do_sample": sample and self.top_p != 0}
        names = ["repetition_penalty", "presence_penalty", "frequency_penalty"]
        names += ["temperature", "top_p", "top_k", "min_p"] if options["do_sample"] else []
        options |= {name: value for name in names if (value := getattr(self, name)) is not None}
        options |= {"top_k": 0} if options.get("top_k") == -1 else {}  # as vLLM's clients turn it off
        options |= {"eos_token_id": None} if self.ignore_eos else {}
        options |= {"num_chains": num_chains, "max_new_tokens": self.max_completion_tokens or self.max_tokens}
        options |= {"min_confidence": self.min_confidence, "use_verifier": self.use_verifier}
        thinks = self.reasoning_effort != "none" or self.continues  # a start of a reply ends the thinking by itself
        return options | {"thinks": thinks, "written_format": json.dumps(self.response_format)}


def refuse_long_text(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> None:
    """Tokenize ever longer starts of what the chat template wrote, and raise once one of them is well past the limit.

    Counting characters would not do: one token may stand for hundreds of them, and a tokenizer may drop some. A text
    that passes may still have too many tokens, so the caller counts them.
    """
    length = LONG_CHARACTERS
    while length < len(text):
        if len(encode(tokenizer, text[:length])) > limit + _SPARE_TOKENS:
            raise PromptTooLongError(f"The prompt has more than {limit} tokens, and the limit is {limit}.")
        length *= 2
