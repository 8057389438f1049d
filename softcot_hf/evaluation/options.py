"""The options of decoding and of an evaluation."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..data.rows import Row
from ..data.splits import sample_rows
from ..engine import DEFAULT_BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS
from ..flags import option, require_positive
from .baselines import ALL_METHODS

DEFAULT_METHODS = ("zero-shot", "softcot", "shuffled", "mean")


@dataclass
class DecodingOptions:
    """The arguments of `solve` that the commands offer."""

    num_chains: int = option(1, "Chains for each question. Their answers vote.")
    num_thoughts: int | None = option(None, "The number of thoughts. Default: the model's.")
    max_new_tokens: int = option(DEFAULT_MAX_NEW_TOKENS, "The most tokens in a chain.")
    do_sample: bool | None = field(
        default=None,
        metadata={
            "help": "Sample. Default: one chain is greedy, and several are sampled.",
            "nargs": "?",
            "const": True,
        },
    )
    temperature: float | None = option(None, "Sampling temperature. Default: the generation config's.")
    top_p: float | None = option(None, "Nucleus sampling. 1 turns it off. Default: the generation config's.")
    top_k: int | None = option(None, "Top-k sampling. 0 turns it off. Default: the generation config's.")
    repetition_penalty: float | None = option(None, "1 turns it off. Default: the generation config's.")
    batch_size: int = option(DEFAULT_BATCH_SIZE, "Chains written at once. It is halved if memory runs out.")
    engine: str = option("transformers", "What writes the chains: transformers, or vllm with --base-url.")
    base_url: str | None = option(None, "A vLLM server that was started with --enable-prompt-embeds.")
    _: KW_ONLY
    penalize_prompt: bool = option(True, "Whether the repetition penalty also falls on the prompt's tokens.")
    constrain_labels: bool = option(False, "Allow no reply but one of the labels.")

    def __post_init__(self) -> None:
        require_positive(self, "num_chains", "max_new_tokens", "batch_size")

    def for_solver(self) -> dict[str, Any]:
        names = DecodingOptions.__dataclass_fields__.keys() - {"num_thoughts", "constrain_labels"}
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass
class EvalOptions(DecodingOptions):
    """The options of `evaluate_model`, which describes them."""

    methods: list[str] | None = option(
        None, f"Any of {', '.join(ALL_METHODS)}. Default: zero-shot, the model's own method and its controls."
    )
    seeds: list[int] = field(
        default_factory=lambda: [0], metadata={"help": "Seeds for sampling, worked examples and shuffling."}
    )
    split: str = option("test", "The split to answer: test, validation or train.")
    limit: int | None = option(None, "Answer only this many rows, from the start. Default: all.")
    train_data: str | None = option(None, "Rows for few-shot and the leak check. Default: the task's train split.")
    num_examples: int = option(4, "Worked examples for few-shot.")
    hint_tokens: int | None = option(None, "The most tokens in an assist-cot hint. Default: the number of thoughts.")
    sample: int | None = option(None, "Answer only a fixed random sample of this many rows. Default: all.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "limit", "sample", "num_examples", "hint_tokens", "num_thoughts")
        if isinstance(self.methods, str):
            self.methods = [self.methods]
        for name in self.methods or ():
            if name not in ALL_METHODS:
                raise ValueError(f"Unknown method {name!r}. Choose from {', '.join(ALL_METHODS)}.")
        self.methods = self.methods and [name for name in ALL_METHODS if name in self.methods]
        self.seeds = sorted(set(self.seeds))
        if not self.seeds:
            raise ValueError("Give at least one seed.")

    def choose(self, rows: Sequence[Row]) -> list[Row]:
        """The rows to answer."""
        return sample_rows(rows[: self.limit], self.sample)
