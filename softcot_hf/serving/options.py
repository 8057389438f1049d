"""The server's settings and limits."""

from dataclasses import dataclass

from ..evaluation.settings import GenerationOptions
from ..utils.flags import option, require_positive

MOST_NEW_TOKENS = 2048  # in a reply, unless `max_new_tokens` is given or the model's own limit is higher


@dataclass
class ServingOptions(GenerationOptions):
    """The arguments of `Server`, which are also the flags of `softcot serve`."""

    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines connect.")
    port: int = option(8000, "The port to listen on. 0 picks a free one.")
    api_key: str | None = option(None, "The key that clients must send. Default: SOFTCOT_API_KEY, or else none.")
    max_queue: int = option(256, "The number of chains that may wait. Further requests get status 429.")
    max_body_bytes: int = option(2**20, "The largest request body. A larger one gets status 413.")
    max_prompt_tokens: int = option(2048, "The most tokens in a prompt. A longer one gets status 400.")
    shutdown_seconds: int = option(300, "How long the requests in flight may take to finish after SIGTERM.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_body_bytes", "max_prompt_tokens", "shutdown_seconds")
        if self.max_queue < 0:
            raise ValueError(f"max_queue must be at least 0, not {self.max_queue}.")
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {self.port}.")
        if self.repetition_penalty is not None and not 0.1 <= self.repetition_penalty <= 10:  # as in a request
            raise ValueError(f"repetition_penalty must be from 0.1 to 10, not {self.repetition_penalty}.")
        if self.api_key is not None and not self.api_key.strip():  # often a shell variable that was never set
            raise ValueError("The API key is empty. To serve without one, leave out --api-key and SOFTCOT_API_KEY.")
