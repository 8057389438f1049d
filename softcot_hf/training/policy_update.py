"""One update of the policy from groups of chains, bounded by how far it moves the policy's own predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, isfinite

import torch
from accelerate.utils import reduce
from torch import Tensor

from ..data.rows import Row
from ..engine.attention import Segment
from ..engine.policy import Replies, policy_log_probs, read_once
from ..engine.prompts import Prompt
from ..modeling_softcot import SoftCoTForCausalLM
from ..utils.processes import own_share, process_state
from .groups import Group, GroupAdvantages

_MOST_RATIO = 2.0  # a token counts at most this many times, however much likelier it has become since it was sampled
# The KL divergence is measured on whole chains, because their starts may be a formula that no update changes.
_WATCHED_CHAINS, _WATCHED_TOKENS = 4, 192  # chains are added until either is reached
# In nats for a token. After imitation a chain has a few open choices, and the whole bound spent on those ruins them.
_USUAL_ENTROPY = 0.2
_TOKENS_AT_ONCE = 1536  # each has several copies of a score for every token of the vocabulary
_TRIES = 4  # to bring an update within the bound, before it is dropped
_MARGIN = 0.8


@dataclass
class Policy:
    """The model as a distribution over chains. Every process holds the same groups and the same weights."""

    model: SoftCoTForCausalLM
    rows: Sequence[Row]
    temperature: float
    chains_at_once: int

    def __post_init__(self) -> None:
        self.weights: list[Tensor] = [weight for weight in self.model.method.parameters() if weight.requires_grad]

    def copy_weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def set_weights(self, values: Sequence[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)

    @torch.no_grad()
    def recall_log_probs(self, groups: Sequence[GroupAdvantages]) -> None:
        """Before any update, work out the log-probabilities that the engine did not give, as vLLM does not."""
        missing = [scored for scored in _balanced_share(groups) if scored.group.log_probs is None]
        for scored, _, log_probs in self._chosen(missing):
            scored.group.log_probs = (scored.group.log_probs or []) + log_probs.tolist()

    def set_gradients(self, groups: Sequence[GroupAdvantages]) -> float:
        """Give the weights the policy gradient, scaled to one length. Returns the loss of a token, or NaN.

        Each token is weighted by how much likelier it is now than when it was sampled, up to a limit. That corrects
        for the round's earlier updates and for the sampler's rounding, as trl's truncated importance sampling does.
        """
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)
        summed_loss = torch.zeros((), device=self.weights[0].device)
        for scored, tokens, log_probs in self._chosen(_balanced_share(groups)):
            lengths = torch.tensor(list(map(len, scored.group.tokens)))
            advantages = torch.tensor(scored.advantages).repeat_interleave(lengths)[tokens].to(log_probs)
            sampled = torch.tensor(scored.group.log_probs)[tokens].to(log_probs)
            ratios = (log_probs.detach() - sampled).exp().clamp_max(_MOST_RATIO)
            loss = -(ratios * advantages * log_probs).sum()
            loss.backward()
            summed_loss += loss.detach().to(summed_loss)
        summed_loss, *total = reduce([summed_loss, *(weight.grad for weight in self.weights)], "sum")
        norm = float(torch.nn.utils.get_total_norm(self._at_their_rates(total)))
        for weight, gradient in zip(self.weights, total, strict=True):
            weight.grad = gradient / (norm or 1)
        return float(summed_loss) / sum(scored.size for scored in groups) if isfinite(norm) else float("nan")

    @torch.no_grad()
    def predictions(self, groups: Sequence[GroupAdvantages]) -> Tensor | None:
        """The policy's distributions over a few chains, of which this process takes its share."""
        chosen: list[Group] = []
        for scored in groups[:_WATCHED_CHAINS]:
            if sum(len(group.tokens[0]) for group in chosen) < _WATCHED_TOKENS:
                chosen.append(scored.group)
        if not (watched := own_share(chosen)):
            return None
        replies = [Replies(self._embeds(group), group.tokens[:1]) for group in watched]
        start = self._common_start(watched)
        # Never in int8, whose rounding would pass for a change of the policy.
        found = policy_log_probs(self.model.language_model, replies, self.temperature, self.model.slot_id, start)
        return found[:: ceil(len(found) / _TOKENS_AT_ONCE)].contiguous()

    @torch.no_grad()
    def step(
        self,
        optimizer: torch.optim.Optimizer,
        share: float,
        max_kl: float,
        watched: Sequence[GroupAdvantages],
        before: Tensor | None,
    ) -> tuple[float, float, Tensor | None]:
        """Take `share` of the optimizer's step, or as much of that as keeps the KL divergence within `max_kl`.

        The bound is lower in proportion where the policy's entropy is below the usual. `before` is
        `predictions(watched)`. Returns the share that was last tried, the divergence for each token, and the new
        predictions.
        """
        max_kl *= min(1, -self._mean(before, before) / _USUAL_ENTROPY)
        start = self.copy_weights()
        optimizer.step()
        optimizer.zero_grad()
        moves = self._at_their_rates([weight - old for weight, old in zip(self.weights, start, strict=True)])
        for _ in range(_TRIES):
            self.set_weights([old + share * move for old, move in zip(start, moves, strict=True)])
            after = self.predictions(watched)
            if (divergence := self._divergence(before, after)) <= max_kl:
                return share, divergence, after
            # It grows as the square of a small step, and more slowly once the policy has broken down.
            share *= _MARGIN * (max_kl / divergence) ** 0.5 if divergence < 1 else 0.05
        self.set_weights(start)
        return share, 0.0, before

    def _at_their_rates(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        multipliers = self.model.method.grpo_rate_multipliers()  # by now, of the gains that any checkpoint has
        return [multiplier * part for multiplier, part in zip(multipliers, tensors, strict=True)]

    def _mean(self, before: Tensor | None, values: Tensor | None) -> float:
        """That of `values` for a token, under the distributions `before`, over all the processes."""
        sums = torch.zeros(2, device=self.weights[0].device)
        if before is not None and values is not None:
            sums[0], sums[1] = (before.exp() * values).sum(), len(before)
        total, tokens = reduce(sums, "sum").tolist()
        return total / tokens

    def _divergence(self, before: Tensor | None, after: Tensor | None) -> float:
        return self._mean(before, None if before is None or after is None else before - after)

    def _chosen(self, groups: Sequence[GroupAdvantages]) -> Iterator[tuple[GroupAdvantages, slice, Tensor]]:
        """For a few chains at a time: their group, their tokens' places in it, and those tokens' log-probabilities.

        The prompts' common start runs forward before the first, and backward after the last.
        """
        if not groups:
            return
        model = self.model.for_decoding(self.model.language_model)
        start = self._common_start([scored.group for scored in groups])
        with read_once(model, start):
            for scored in groups:
                first = 0
                for chains in self._in_passes(scored.group.tokens):
                    replies = Replies(self._embeds(scored.group), chains)
                    log_probs = policy_log_probs(model, [replies], self.temperature, self.model.slot_id, start)
                    tokens = torch.tensor([[token] for chain in chains for token in chain], device=log_probs.device)
                    yield scored, slice(first, first + len(tokens)), log_probs.gather(1, tokens)[:, 0]
                    first += len(tokens)

    def _in_passes(self, chains: list[list[int]]) -> list[list[list[int]]]:
        passes: list[list[list[int]]] = []
        for chain in chains:
            last = passes[-1] if passes else []
            if 0 < len(last) < self.chains_at_once and sum(map(len, last)) + len(chain) <= _TOKENS_AT_ONCE:
                last.append(chain)
            else:
                passes.append([chain])
        return passes

    def _prompt(self, group: Group) -> Prompt:
        row = self.rows[group.row]
        return self.model.prompt_for(row["question"], row.get("earlier_turns") or ())

    def _embeds(self, group: Group) -> Tensor:
        prompt = self._prompt(group)
        return self.model.embed(torch.tensor([prompt.ids]), prompt.thoughts()[0] if prompt.thoughts else None)[0]

    def _common_start(self, groups: Sequence[Group]) -> Segment:
        """Each prompt keeps its last token, which predicts a reply. No slot is shared, so zeros do as the thoughts."""
        model, prompts = self.model, [self._prompt(group).ids for group in groups]
        length = min(model.method.shared_length(prompts), min(map(len, prompts)) - 1)
        slots = prompts[0].count(model.slot_id)
        assert model.config.hidden_size
        zeros = torch.zeros(slots, model.config.hidden_size) if slots else None
        return Segment(model.embed(torch.tensor(prompts[:1]), zeros)[0, :length])


def _balanced_share(groups: Sequence[GroupAdvantages]) -> list[GroupAdvantages]:
    """This process's groups. The largest go first, each to the process that has the fewest tokens so far."""
    state = process_state()
    shares: list[list[GroupAdvantages]] = [[] for _ in range(state.num_processes)]
    for group in sorted(groups, key=lambda scored: -scored.size):
        min(shares, key=lambda share: sum(scored.size for scored in share)).append(group)
    return shares[state.process_index]
