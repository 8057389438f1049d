"""SoftCoT++: K learned placeholder embeddings give K sets of thoughts, and a contrastive loss keeps them apart.

The contrastive loss and its weight are our own design, not the paper's.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import DynamicCache, PreTrainedModel

from ..configuration_softcot import SoftCoTConfig
from ..engine import check_embeddings
from ..methods import Question, Setting
from ..projectors import DESCRIPTION, AssistedMethod, Vectors
from ..prompting.examples import IGNORED
from ..prompting.reader import QuestionReader
from ..prompting.texts import NEUTRAL_TEXT
from ..upstream import embed_tokens, input_device, with_cache

_PLACEHOLDER_PACE = 0.1  # slower than the projector, which has to keep up with the states that they give
_TEMPERATURE = 0.1


class SoftCoTPlusPlus(AssistedMethod):
    name, order = "softcot++", 1
    description = (
        f"# SoftCoT++ projector\n\n{DESCRIPTION} Learned placeholders give several sets of thoughts, and "
        "`model.solve` spreads its chains over them."
    )
    parts = ("projector", "placeholders")
    settings: ClassVar = AssistedMethod.settings | {
        "num_sets": Setting(4, int, "The number of sets of thoughts for one question.", minimum=2),
        "contrastive_weight": Setting(0.1, float, "Weight of the contrastive loss.", minimum=0),
    }

    def __init__(self, config: SoftCoTConfig) -> None:
        super().__init__(config)
        assert config.assistant_hidden_size
        self.placeholders = Vectors(config.num_sets, config.assistant_hidden_size, _PLACEHOLDER_PACE)

    def attach(self, reader: QuestionReader, backbone: PreTrainedModel, assistant: PreTrainedModel | None) -> None:
        super().attach(reader, backbone, assistant)
        check_embeddings(self.assistant)  # which reads its placeholders as embeddings

    def states(self, questions: Sequence[str], count: int) -> Tensor:
        return torch.stack([self._sets(question, count) for question in questions])

    def _sets(self, question: str, count: int) -> Tensor:
        """Set k adds learned vector k to each placeholder's embedding.

        The question is read once, with no gradients, and the K sets go on from it in one batch.
        """
        ids = torch.tensor([self.reader.assistant_ids(question, count)], device=input_device(self.assistant))
        body, cache, learned = (
            self.assistant.base_model,
            DynamicCache(config=self.assistant.config),
            self.placeholders(),
        )
        with torch.autocast(ids.device.type, enabled=False):
            with torch.no_grad():
                body(input_ids=ids[:, :-count], **with_cache(body, cache))
            cache.batch_repeat_interleave(len(learned))
            words = embed_tokens(self.assistant, ids[:, -count:])
            return body(inputs_embeds=words + learned[:, None].to(words), **with_cache(body, cache)).last_hidden_state

    @torch.no_grad()
    def calibrate(self) -> None:
        """The learned vectors start at random, as large as the assistant's own embeddings."""
        words = embed_tokens(self.assistant, torch.tensor(self.reader.assistant_ids(NEUTRAL_TEXT, 0))).float().cpu()
        self.placeholders.calibrate(torch.randn(self.placeholders.weight.shape) * words.square().mean().sqrt(), words)
        super().calibrate()

    def start_at(self, states: Tensor, thoughts: Tensor | None) -> None:
        """Each set starts in a random direction from `thoughts`. Between equal sets, the loss would have no slope."""
        pause, (questions, sets, count, _) = self.pause().float().cpu(), states.shape
        size = self.ordinary_embeddings().float().square().mean().sqrt().cpu()
        directions = size * torch.randn(sets, 1, pause.shape[-1], generator=torch.Generator().manual_seed(0))
        shared = pause.expand(questions, count, -1) if thoughts is None else thoughts.cpu()
        super().start_at(states, shared[:, None] + directions)

    def training_thoughts(
        self, questions: Sequence[Question], count: int, labels: Tensor | None, num_items_in_batch: Tensor | int | None
    ) -> tuple[Tensor, Tensor | None]:
        """One random set for each row.

        In the contrastive loss a row counts once for each label, as in the next-token loss, so that accumulated
        batches add up alike.
        """
        sets = self.thoughts(questions, count)
        thoughts = sets[torch.arange(len(sets)), torch.randint(sets.shape[1], (len(sets),))]
        if labels is None or not self.config.contrastive_weight:
            return thoughts, None
        weights = (labels[:, 1:] != IGNORED).sum(1).to(sets.device)
        total = torch.as_tensor(weights.sum() if num_items_in_batch is None else num_items_in_batch).to(sets.device)
        return thoughts, self.config.contrastive_weight * ((contrastive_loss(sets) * weights).sum() / total)


def contrastive_loss(sets: Tensor) -> Tensor:
    """`[batch]` from `[batch, K, N, hidden]`: InfoNCE, in which a set's one positive is itself.

    It is log K for equal sets, and fades once their cosines are a few temperatures below 1.
    """
    units = normalize(sets.flatten(2).float(), dim=-1)
    return ((units @ units.mT - 1) / _TEMPERATURE).logsumexp(-1).mean(-1)
