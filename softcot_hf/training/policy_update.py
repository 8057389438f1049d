"""One update of the policy from groups of chains, bounded by how far it moves the policy's own predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isfinite

import torch
from accelerate.utils import reduce
from torch import Tensor
from transformers import PreTrainedModel

from ..data.rows import Row
from ..engine.policy import Replies, policy_log_probs
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.processes import own_share, process_state
from .groups import Group, GroupAdvantages

_MOST_RATIO = 2.0  # a token counts at most this many times, however much likelier it has become since it was sampled
_WATCHED_CHAINS, _WATCHED_TOKENS = 4, 48  # on which the KL divergence is measured
_TOKENS_AT_ONCE = 1536  # each has several copies of a score for every token of the vocabulary
_TRIES = 4  # to bring an update within the bound, before it is dropped
_MARGIN = 0.8


@dataclass
class Policy:
    """The model as a distribution over chains. Every process holds the same lessons and the same weights."""

    model: SoftCoTForCausalLM
    rows: Sequence[Row]
    temperature: float
    chains_at_once: int

    def __post_init__(self) -> None:
        method = self.model.method
        self.weights: list[Tensor] = [weight for weight in method.parameters() if weight.requires_grad]
        in_frame = {id(weight) for weight in method.frame.parameters()} if method.frame else set()
        self.paces = [1.0 if id(weight) in in_frame else method.grpo_rate_multiplier for weight in self.weights]

    def copy_weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def set_weights(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)

    @torch.no_grad()
    def recall_log_probs(self, lessons: Sequence[GroupAdvantages]) -> None:
        """Before any update, work out the log-probabilities that the engine did not give, as vLLM does not."""
        for lesson in _balanced_share(lessons):
            if lesson.group.log_probs is None:
                lesson.group.log_probs = torch.cat([own for _, own in self._chosen(lesson.group)]).tolist()

    def set_gradients(self, lessons: Sequence[GroupAdvantages]) -> float:
        """Give the weights the policy gradient, scaled to one length. Returns the loss of a token, or NaN.

        Each token is weighted by how much likelier it is now than when it was sampled, up to a limit. That corrects
        for the round's earlier updates and for the sampler's rounding, as trl's truncated importance sampling does.
        """
        total = [torch.zeros_like(weight) for weight in self.weights]
        summed_loss = torch.zeros((), device=total[0].device)
        for lesson in _balanced_share(lessons):
            lengths = torch.tensor(list(map(len, lesson.group.tokens)))
            advantages = torch.tensor(lesson.advantages).repeat_interleave(lengths)
            sampled = torch.tensor(lesson.group.log_probs)
            for tokens, log_probs in self._chosen(lesson.group):
                ratios = (log_probs.detach() - sampled[tokens].to(log_probs)).exp().clamp_max(_MOST_RATIO)
                loss = -(ratios * advantages[tokens].to(log_probs) * log_probs).sum()
                summed_loss += loss.detach().to(summed_loss)
                gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
                for part, gradient in zip(total, gradients, strict=True):
                    part += gradient
        summed_loss, *total = reduce([summed_loss, *total], "sum")
        norm = float(torch.nn.utils.get_total_norm([pace * part for pace, part in zip(self.paces, total, strict=True)]))
        for weight, gradient in zip(self.weights, total, strict=True):
            weight.grad = gradient / (norm or 1)
        return float(summed_loss) / sum(lesson.size for lesson in lessons) if isfinite(norm) else float("nan")

    @torch.no_grad()
    def predictions(self, lessons: Sequence[GroupAdvantages]) -> Tensor | None:
        """The policy's distributions over the start of a few chains, of which this process takes its share."""
        watched = own_share([lesson.group for lesson in lessons[:_WATCHED_CHAINS]])
        starts = [Replies(self._prompt(group), [group.tokens[0][:_WATCHED_TOKENS]]) for group in watched]
        # Never in int8, whose rounding would pass for a change of the policy.
        return self._log_probs(self.model.language_model, starts) if starts else None

    @torch.no_grad()
    def step(
        self,
        optimizer: torch.optim.Optimizer,
        share: float,
        max_kl: float,
        watched: Sequence[GroupAdvantages],
        before: Tensor | None,
    ) -> tuple[float, Tensor | None]:
        """Take `share` of the optimizer's step, or as much of that as keeps the KL divergence within `max_kl`.

        `before` is `predictions(watched)`. Returns the divergence for each token, and the new predictions.
        """
        start = self.copy_weights()
        optimizer.step()
        optimizer.zero_grad()
        moves = [pace * (weight - old) for pace, weight, old in zip(self.paces, self.weights, start, strict=True)]
        for _ in range(_TRIES):
            self.set_weights([old + share * move for old, move in zip(start, moves, strict=True)])
            after = self.predictions(watched)
            if (divergence := self._divergence(before, after)) <= max_kl:
                return divergence, after
            # It grows as the square of a small step, and more slowly once the policy has broken down.
            share *= _MARGIN * (max_kl / divergence) ** 0.5 if divergence < 1 else 0.05
        self.set_weights(start)
        return 0.0, before

    def _divergence(self, before: Tensor | None, after: Tensor | None) -> float:
        sums = torch.zeros(2, device=self.weights[0].device)
        if before is not None and after is not None:
            sums[0], sums[1] = (before.exp() * (before - after)).sum(), len(before)
        divergence, tokens = reduce(sums, "sum").tolist()
        return divergence / tokens

    def _chosen(self, group: Group) -> Iterator[tuple[slice, Tensor]]:
        """For a few chains at a time, their tokens' places among the group's, and those tokens' log-probabilities."""
        end, language_model = 0, self.model.for_decoding(self.model.language_model)
        for chains in self._in_passes(group.tokens):
            log_probs = self._log_probs(language_model, [Replies(self._prompt(group), chains)])
            tokens = torch.tensor([[token] for chain in chains for token in chain], device=log_probs.device)
            yield slice(end, end := end + len(tokens)), log_probs.gather(1, tokens)[:, 0]

    def _in_passes(self, chains: list[list[int]]) -> list[list[list[int]]]:
        passes: list[list[list[int]]] = []
        for chain in chains:
            last = passes[-1] if passes else []
            if 0 < len(last) < self.chains_at_once and sum(map(len, last)) + len(chain) <= _TOKENS_AT_ONCE:
                last.append(chain)
            else:
                passes.append([chain])
        return passes

    def _prompt(self, group: Group) -> Tensor:
        row = self.rows[group.row]
        prompt = self.model.prompt_for(row["question"], row.get("earlier_turns") or ())
        return self.model.embed(torch.tensor([prompt.ids]), prompt.thoughts()[0] if prompt.thoughts else None)[0]

    def _log_probs(self, language_model: PreTrainedModel, groups: Sequence[Replies]) -> Tensor:
        return policy_log_probs(language_model, groups, self.temperature, self.model.slot_id)


def _balanced_share(lessons: Sequence[GroupAdvantages]) -> list[GroupAdvantages]:
    """This process's lessons. The largest go first, each to the process that has the fewest tokens so far."""
    state = process_state()
    shares: list[list[GroupAdvantages]] = [[] for _ in range(state.num_processes)]
    for lesson in sorted(lessons, key=lambda lesson: -lesson.size):
        min(shares, key=lambda share: sum(own.size for own in share)).append(lesson)
    return shares[state.process_index]
