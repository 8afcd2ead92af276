"""What a run starts from: an architecture, a checkpoint directory, or a model on the Hugging Face Hub."""

import functools
from pathlib import Path

from summ_ops.io.digests import WEIGHT_SUFFIXES, compute_directory_digest
from summ_ops.models import ARCHITECTURES
from summ_ops.recipes.tasks.registry import resolve_model_source


class ModelSource:
    """Resolves `name` at most once, and only on first use, since that may download a model."""

    def __init__(self, name: str | Path) -> None:
        self.name = name

    @functools.cached_property
    def resolved(self) -> str:
        """The name of an architecture, or the absolute path of a checkpoint."""
        return resolve_model_source(self.name)

    @functools.cached_property
    def identifier(self) -> str:
        """What a run saves to recognize its source. It holds no path, and survives a move of the source."""
        return get_identifier(self.resolved)

    def names_directory(self, directory: Path) -> bool:
        return self.name not in ARCHITECTURES and Path(self.name).resolve() == directory.resolve()

    def has_identifier(self, identifier: str) -> bool:
        """A Hub name matches with no download, whatever commit it now refers to."""
        return self.name == identifier or self.identifier == identifier


def get_identifier(source: str) -> str:
    """Converts a checkpoint's absolute path, which runs of format 1 also saved. Any other `source` is unchanged."""
    if not (path := Path(source)).is_absolute():
        return source
    if path.parent.name == "snapshots" and (repository := path.parent.parent.name).startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    if not path.is_dir():
        return f"the former directory {path.name}"
    return f"the weights with digest {compute_directory_digest(path, WEIGHT_SUFFIXES)}"
