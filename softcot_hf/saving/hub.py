"""Pushing a model's own files, and nothing else, to the Hub."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from .card import CARD_NAME


def push_model(
    save: Callable[[Path, str], None],
    repo_id: str,
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    card: Path | None = None,
    **commit: Any,
) -> Any:
    """Upload what `save(folder, repo_id)` writes in a new folder.

    The folder starts with `card` or, without one, with the repo's own card, so that the user's text in it is kept.
    `commit` goes to `upload_folder`.
    """
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision and not revision.startswith("refs/pr"):
        try:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        except HfHubHTTPError:
            if not commit.get("create_pr"):  # which needs no right to write, only a branch that exists
                raise
    with tempfile.TemporaryDirectory() as name:
        with suppress(EntryNotFoundError):
            shutil.copyfile(card or api.hf_hub_download(repo_id, CARD_NAME, revision=revision), Path(name, CARD_NAME))
        save(Path(name), repo_id)
        return api.upload_folder(repo_id=repo_id, folder_path=name, revision=revision, **commit)
