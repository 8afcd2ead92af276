"""Locates a checkpoint, and downloads only the files of it that are needed from the Hugging Face Hub."""

import contextlib
import glob
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from summ_ops.io import checkpoint_files
from summ_ops.io.checkpoint_files import CONFIG_FILE, GENERATION_CONFIG_FILE, TOKENIZER_FILE

_HUB_OPTIONS = ("revision", "token", "subfolder", "cache_dir", "local_files_only", "force_download")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_RETRY_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")


def pop_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns those of `options` that locate a checkpoint."""
    return {name: options.pop(name) for name in _HUB_OPTIONS if name in options}


def resolve_directory(
    name_or_folder: str | os.PathLike[str],
    check_config: Callable[[Path], Any],
    *,
    subfolder: str | None = None,
    **download_options: Any,
) -> Path:
    """Returns a local directory, or downloads `owner/name` from the Hub and returns its directory in the cache.

    Args:
        name_or_folder: Only a `str` can be a Hub name. If `owner` is a local directory, it is a mistyped path.
        check_config: Receives the directory once only config.json is downloaded, and raises to reject the model.
        subfolder: The checkpoint's path within the directory or repository.
        **download_options: Passed to `huggingface_hub.snapshot_download`.

    Raises:
        FileNotFoundError: There is no such directory, or the download failed.
        NotADirectoryError: The path is a file.
    """
    if is_hub_name(name_or_folder):
        repository = _Repository(str(name_or_folder), subfolder or "", download_options)
        check_config(repository.download_files([CONFIG_FILE]))
        return _download_checkpoint(repository)
    path = Path(name_or_folder, subfolder or "")
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file. A checkpoint is the directory that contains {CONFIG_FILE}.")
    raise FileNotFoundError(f"There is no checkpoint directory {path}.")


def is_hub_name(name_or_folder: object) -> bool:
    if not isinstance(name_or_folder, str):
        return False
    return bool(_HUB_NAME.fullmatch(name_or_folder)) and not Path(name_or_folder).parent.exists()


class _Repository:
    """A directory of a Hub repository. Every download is from the commit of the first."""

    def __init__(self, name: str, subfolder: str, options: dict[str, Any]) -> None:
        self._name, self._subfolder, self._options = name, subfolder, dict(options)

    def download_files(self, file_names: Iterable[str]) -> Path:
        """Downloads those of `file_names` that exist, and returns their directory."""
        import huggingface_hub  # slow to import, and needed only here

        patterns = [glob.escape(str(PurePosixPath(self._subfolder, name))) for name in file_names]
        try:
            with _reduce_download_output():
                snapshot = Path(huggingface_hub.snapshot_download(self._name, allow_patterns=patterns, **self._options))
        except Exception as error:  # those of the HTTP client share no base class across versions
            raise FileNotFoundError(
                f"There is no checkpoint directory {self._name}, and the download from the Hugging Face Hub failed: "
                + _describe_error(error)
            ) from error
        if _COMMIT_HASH.fullmatch(snapshot.name):
            self._options["revision"] = snapshot.name
        return snapshot / self._subfolder


def _download_checkpoint(repository: _Repository) -> Path:
    """Downloads the tokenizer and the weights, each in the first of its formats that the repository has."""
    safetensors_files, torch_files = checkpoint_files.WEIGHT_LAYOUTS[:2], checkpoint_files.WEIGHT_LAYOUTS[2:]
    directory = repository.download_files(
        [
            GENERATION_CONFIG_FILE,
            *checkpoint_files.TOKENIZER_FILES,
            *checkpoint_files.CHAT_TEMPLATE_FILES,
            *safetensors_files,
        ]
    )
    file_names: list[str] = []
    if not (directory / TOKENIZER_FILE).exists():
        file_names += [*checkpoint_files.VOCABULARY_FILES, *checkpoint_files.OTHER_VOCABULARY_FILES]
    if not any((directory / name).exists() for name in safetensors_files):
        file_names += torch_files
    if file_names:
        repository.download_files(file_names)
    if shard_names := set(checkpoint_files.read_weight_map(directory).values()):
        repository.download_files(sorted(shard_names))
    return directory


@contextlib.contextmanager
def _reduce_download_output() -> Iterator[None]:
    """Omits the warning for each retry, and the progress bars unless standard error is a terminal or a notebook."""
    from huggingface_hub import utils

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _RETRY_LOGGERS):
            logger.addFilter(is_error)
            stack.callback(logger.removeFilter, is_error)
        is_interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        if not (is_interactive or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ or utils.are_progress_bars_disabled()):
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        yield


def _describe_error(error: Exception) -> str:
    """Returns one line."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated. Request access on its page, and run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository. If it is private, run `hf auth login`."
    return " ".join(str(error).split()) or type(error).__name__
