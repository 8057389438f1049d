"""SoftCoT++: K learned placeholder embeddings give K sets of thoughts, and a contrastive loss keeps them apart.

The contrastive loss and its weight are our own design, not the paper's.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import DynamicCache

from ..configuration_softcot import SoftCoTConfig
from ..engine import check_embeddings
from ..engine.spans import without_cudnn_attention
from ..prompting.examples import IGNORED
from ..prompting.texts import CALIBRATION_QUESTIONS, NEUTRAL_TEXT
from ..upstream import embed_tokens, input_device, with_cache
from .interface import FrozenModels, Inputs, Question, Setting
from .projectors import ScaledProjector
from .softcot import ProjectorMethod
from .vectors import Vectors

_PLACEHOLDER_MULTIPLIER = 0.1  # slower than the projector, which has to keep up with the states that they give
_TEMPERATURE = 0.1


class SoftCoTPlusPlus(ProjectorMethod):
    name = "softcot++"
    description = (
        "# SoftCoT++ projector\n\nA frozen assistant reads the question, this projector turns its hidden states into "
        "several sets of soft thoughts, and a frozen backbone reasons from them "
        "([Xu et al., 2025](https://arxiv.org/abs/2505.11484)). `model.solve` spreads its chains over the sets."
    )
    gains_by_examples = False
    settings: ClassVar = ProjectorMethod.settings | {
        "num_sets": Setting(4, int, "The number of sets of thoughts for one question.", minimum=2),
        "contrastive_weight": Setting(0.1, float, "Weight of the contrastive loss.", minimum=0),
    }

    def __init__(self, config: SoftCoTConfig, frozen: FrozenModels) -> None:
        super().__init__(config, frozen)
        check_embeddings(frozen.assistant)  # which reads its placeholders as embeddings
        self.placeholders = Vectors(config.num_sets, self.assistant_width, _PLACEHOLDER_MULTIPLIER)

    def states(self, questions: Sequence[Question], count: int) -> Tensor:
        return torch.stack([self._sets(question.text, count) for question in questions])

    @without_cudnn_attention()
    def _sets(self, question: str, count: int) -> Tensor:
        """Set k adds learned vector k to each placeholder's embedding.

        The question is read once, with no gradients, and the K sets go on from it in one batch.
        """
        assistant, learned = self.frozen.assistant, self.placeholders()
        ids = torch.tensor([self.reader.assistant_ids(question, count)], device=input_device(assistant))
        body, cache = assistant.base_model, DynamicCache(config=assistant.config)
        with torch.autocast(ids.device.type, enabled=False):
            with torch.no_grad():
                body(input_ids=ids[:, :-count], **with_cache(body, cache))
            cache.batch_repeat_interleave(len(learned))
            words = embed_tokens(assistant, ids[:, -count:])
            return body(inputs_embeds=words + learned[:, None].to(words), **with_cache(body, cache)).last_hidden_state

    @torch.no_grad()
    def calibrate(self) -> None:
        """The learned vectors start at random, as large as the assistant's own embeddings."""
        ids = torch.tensor(self.reader.assistant_ids(NEUTRAL_TEXT, 0))
        size = embed_tokens(self.frozen.assistant, ids).float().square().mean().sqrt().cpu()
        self.placeholders.calibrate(torch.randn(self.placeholders.weight.shape) * size, size)
        super().calibrate()
        if isinstance(self.projector, ScaledProjector):
            states = self._states_of(CALIBRATION_QUESTIONS)
            self.projector.regress(states, self._parted(None, len(states)))

    def fit_start(self, questions: Sequence[str], thoughts: Tensor | None) -> None:
        super().fit_start(questions, self._parted(thoughts, len(questions)))

    def _parted(self, thoughts: Tensor | None, questions: int) -> Tensor:
        """Each set starts in a random direction from `thoughts`. Between equal sets, the loss would have no slope."""
        seeded = torch.Generator().manual_seed(0)
        directions = torch.randn(self.config.num_sets, 1, self.width, generator=seeded)
        first = self.frozen.first_thoughts(self.config.thought_words, self.config.num_thoughts)
        shared = (first.expand(questions, -1, -1) if thoughts is None else thoughts).cpu()
        return shared[:, None] + self.frozen.embedding_size().cpu() * directions

    def thoughts_and_penalty(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """In training, each row gets a random set.

        In the contrastive loss a row counts once for each label, as in the next-token loss, so that accumulated
        batches add up alike.
        """
        if not self.training:
            return super().thoughts_and_penalty(inputs)
        sets, labels = self.thoughts(inputs.questions, inputs.count), inputs.labels
        thoughts = sets[torch.arange(len(sets)), torch.randint(sets.shape[1], (len(sets),))]
        if labels is None or not self.config.contrastive_weight:
            return thoughts, None
        weights = (labels[:, 1:] != IGNORED).sum(1).to(sets.device)
        total = torch.as_tensor(weights.sum() if inputs.num_items is None else inputs.num_items).to(sets.device)
        return thoughts, self.config.contrastive_weight * ((contrastive_loss(sets) * weights).sum() / total)


def contrastive_loss(sets: Tensor) -> Tensor:
    """`[batch]` from `[batch, K, N, hidden]`: InfoNCE, in which a set's one positive is itself.

    It is log K for equal sets, and fades once their cosines are a few temperatures below 1.
    """
    units = normalize(sets.flatten(2).float(), dim=-1)
    return ((units @ units.mT - 1) / _TEMPERATURE).logsumexp(-1).mean(-1)
