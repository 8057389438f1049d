"""What a chat request may hold, and the shape of an error, as in OpenAI's API."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from transformers import PreTrainedTokenizerBase

from ..prompting.reader import PromptTooLongError
from ..prompting.template import encode

# Tokenizing takes hundreds of bytes of memory for each character, which matters from about this many on.
LONG_CHARACTERS = 2**14
# A cut changes only the tokens next to it. This is several times as many as the longest token could be split into.
_SPARE_TOKENS = 1024


def refuse_long_text(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> None:
    """Tokenize ever longer starts of a prompt, and raise once one of them is well past the limit.

    Counting characters would not do: one token may stand for hundreds of them, and a tokenizer may drop some.

    Args:
        tokenizer: The one that the prompt is for.
        text: The prompt as the chat template writes it, which may be much shorter than its messages.
        limit: The most tokens allowed. A text that passes may still have more, so the caller counts them.
    """
    length = LONG_CHARACTERS
    while length < len(text):
        if len(encode(tokenizer, text[:length])) > limit + _SPARE_TOKENS:
            raise PromptTooLongError(f"The prompt has more than {limit} tokens, and the limit is {limit}.")
        length *= 2


# Options that are refused unless they have one of these values, which ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
}
_NO_EFFECT = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
_LOWEST_TEMPERATURE = 1e-5  # dividing by less could overflow, which would fail the whole batch
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 502: "server_error"}


class ApiError(Exception):
    """A refusal or failure that the client is told of."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'Each part must be {{"type": "text", "text": "..."}}, and one has the type {kind!r:.40}')
    return "".join(part["text"] for part in content)


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _counted(messages: Any, info: ValidationInfo) -> Any:
    """Each message takes a token at least, and too many would be slow even to check."""
    if isinstance(messages, list) and info.context and len(messages) > (limit := info.context["max_prompt_tokens"]):
        message = f"The prompt has more messages than the limit of {limit} tokens."
        raise ApiError(400, message, "messages", "context_length_exceeded")
    return messages


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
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
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), BeforeValidator(_counted)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(_listed),
    ] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    # These are not OpenAI's.
    top_k: int | None = Field(None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    constrain_labels: bool = False

    @classmethod
    def read(cls, body: bytes | bytearray, max_prompt_tokens: int) -> Self:
        """Parse a body, or raise an `ApiError` that names the first field that cannot work."""
        try:
            request = cls.model_validate_json(body, context={"max_prompt_tokens": max_prompt_tokens})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"])) or None
            raise ApiError(
                400, f"{field or 'The body'}: {first['msg'].removeprefix('Value error, ')}.", field
            ) from None
        extra = request.model_extra or {}
        for name, value in extra.items():
            if name not in _NO_EFFECT and value not in _NEUTRAL.get(name, ()):
                message = f"This server does not support {name:.80}. Leave it out."
                raise ApiError(400, message, name[:80], "unsupported_parameter")
        extra.clear()  # parsed, `metadata` can be many times the size of the body, and a request may wait for long
        return request

    def is_long(self) -> bool:
        """Whether tokenizing the messages could take much memory."""
        return sum(len(message.content) for message in self.messages) > LONG_CHARACTERS

    def chat(self) -> list[dict[str, str]]:
        """The messages as chat templates take them. Few templates know the developer role."""
        return [{"role": m.role.replace("developer", "system"), "content": m.content} for m in self.messages]

    def generation(self) -> dict[str, Any]:
        """The options of `solve` that say how tokens are chosen. Without a temperature, it samples only if asked to."""
        if self.temperature is None:
            sample = self.n > 1 or bool(self.top_k) or self.top_p not in (None, 1)
        else:
            sample = self.temperature >= _LOWEST_TEMPERATURE
        options: dict[str, Any] = {"do_sample": sample and self.top_p != 0}
        names = ["repetition_penalty", *(["temperature", "top_p", "top_k"] if options["do_sample"] else [])]
        return options | {name: value for name in names if (value := getattr(self, name)) is not None}
