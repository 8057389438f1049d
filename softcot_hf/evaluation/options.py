"""What an evaluation can be told."""

from dataclasses import dataclass, field
from typing import Any

from ..baselines import ALL_METHODS
from ..decoding.request import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS

DEFAULT_METHODS = ("zero-shot", "softcot", "shuffled", "mean")


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class DecodingOptions:
    """The arguments of `solve` that the commands offer."""

    num_chains: int = option(1, "Chains for each question. Their answers vote.")
    num_thoughts: int | None = option(None, "N, if not the model's own.")
    max_new_tokens: int = option(DEFAULT_MAX_NEW_TOKENS, "The most tokens in a chain.")
    do_sample: bool | None = field(
        default=None,
        metadata={
            "help": "Sample. Unless told, one chain is greedy and several are sampled.",
            "nargs": "?",
            "const": True,
        },
    )
    temperature: float | None = option(None, "If not the backbone's own.")
    top_p: float | None = option(None, "If not the backbone's own.")
    top_k: int | None = option(None, "If not the backbone's own. 0 turns it off.")
    repetition_penalty: float | None = option(None, "If not the backbone's own. 1 turns it off.")
    batch_size: int = option(DEFAULT_BATCH_SIZE, "Chains written at once. Halved if memory runs out.")
    engine: str = option("transformers", "transformers, or vllm with --base-url.")
    base_url: str | None = option(None, "A vLLM server that was started with --enable-prompt-embeds.")

    def __post_init__(self) -> None:
        self._require_positive("num_chains", "max_new_tokens", "batch_size")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")

    def for_solver(self) -> dict[str, Any]:
        names = DecodingOptions.__dataclass_fields__.keys() - {"num_thoughts"}
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass
class EvalOptions(DecodingOptions):
    methods: list[str] | None = option(
        None, f"Any of {', '.join(ALL_METHODS)}. Unless told: zero-shot, the model's own method and its controls."
    )
    seeds: list[int] = field(
        default_factory=lambda: [0], metadata={"help": "They decide sampling, worked examples and shuffling."}
    )
    split: str = option("test", "test, validation or train.")
    limit: int | None = option(None, "Only the first so many rows.")
    train_data: str | None = option(None, "Rows for few-shot and the leak check, if not the task's own train split.")
    num_examples: int = option(4, "Worked examples for few-shot.")
    hint_tokens: int | None = option(None, "The most tokens in an assist-cot hint, if not N.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("limit", "num_examples", "hint_tokens", "num_thoughts")
        if isinstance(self.methods, str):
            self.methods = [self.methods]
        for name in self.methods or ():
            if name not in ALL_METHODS:
                raise ValueError(f"Unknown method {name!r}. Choose from {', '.join(ALL_METHODS)}.")
        self.methods = self.methods and [name for name in ALL_METHODS if name in self.methods]
        self.seeds = sorted(set(self.seeds))
        if not self.seeds:
            raise ValueError("Give at least one seed.")
