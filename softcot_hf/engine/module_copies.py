"""Module trees of our own on a model's weights, so that the user's model is never changed."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

from transformers import PreTrainedModel

from ..upstream import copy_modules, structure

Change = Callable[[PreTrainedModel], None]

_trees: WeakKeyDictionary[PreTrainedModel, tuple[list[Any], dict[tuple[Change, ...], PreTrainedModel]]]
_trees = WeakKeyDictionary()
_sources: WeakKeyDictionary[PreTrainedModel, ref[PreTrainedModel]] = WeakKeyDictionary()


def module_copy(model: PreTrainedModel, *changes: Change) -> PreTrainedModel:
    """A copy of the model's modules, in eval mode, on the same weights.

    It is built once, and again only if the model's modules, hooks or config have changed. It lives as long as the
    model does. Nothing in it changes while it runs, so threads can share it.

    Args:
        model: The user's model. A tree made here stands for the model that it was made from.
        *changes: Functions that adapt a new copy in place.

    Returns:
        The copy, with the changes made.
    """
    if model in _sources and (source := _sources[model]()) is not None:
        model = source
    present = structure(model)
    known, trees = _trees.get(model, ([], {}))
    if known != present:
        trees = {}
        _trees[model] = present, trees
    if changes not in trees:
        tree = copy_modules(model)
        for change in changes:
            change(tree)
        _sources[tree], trees[changes] = ref(model), tree
    return trees[changes]
