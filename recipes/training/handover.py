"""Passes the stage that the main process has prepared to the other ranks."""

import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch

from summ_ops.recipes import checkpoint
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.record_store import get_temporary_directory
from summ_ops.recipes.training.distributed import MultiProcessContext
from summ_ops.recipes.training.initialization import PreparedStage
from summ_ops.recipes.training.run_directory import HANDOVER_DIRECTORY

_CHUNK_BYTES = 1 << 26


def share_stage(stage: PreparedStage | None, context: MultiProcessContext) -> PreparedStage:
    """Every rank calls this, and only the main process passes `stage`.

    The model goes through the run's directory. The examples are broadcast, so that they are never stored there.
    """

    def save_model() -> tuple[str, bool]:
        assert stage
        checkpoint.save_checkpoint(
            stage.directory / HANDOVER_DIRECTORY, stage.model, stage.tokenizer, record=stage.state
        )
        return str(stage.directory.resolve()), stage.validation_examples is not None

    directory, has_validation = context.run_on_main_process(save_model)
    handover_directory = Path(directory, HANDOVER_DIRECTORY)
    examples = _share_examples(stage.examples if stage else None, context)
    validation_examples = None
    if has_validation:
        validation_examples = _share_examples(stage.validation_examples if stage else None, context)
    if not stage:
        if not (state := checkpoint.load_training_state(handover_directory)):
            raise OSError(f"cannot read {handover_directory}; every rank must see the same output directory")
        model, tokenizer = checkpoint.load_checkpoint(handover_directory)
        stage = PreparedStage(model, tokenizer, state, examples, validation_examples, Path(directory))
    context.sum_over_ranks([0])  # a barrier
    context.run_on_main_process(lambda: shutil.rmtree(handover_directory, ignore_errors=True))
    return stage


def _share_examples(examples: ExampleCache | None, context: MultiProcessContext) -> ExampleCache:
    values = examples.values if examples else {}
    names = context.run_on_main_process(lambda: list(values))
    shared_values = {name: _share_array(values.get(name), context) for name in names}
    return ExampleCache(shared_values, _share_array(examples.field_lengths if examples else None, context))


def _share_array(array: np.ndarray | None, context: MultiProcessContext) -> np.ndarray:
    """Returns the main process's contiguous `array`. The other ranks map one copy for each machine."""
    source = cast(np.ndarray, array)
    shape, dtype, byte_count = context.run_on_main_process(lambda: (source.shape, source.dtype.str, source.nbytes))
    with _open_machine_file(context) as (file, is_writer):
        for start in range(0, byte_count, _CHUNK_BYTES):
            chunk = np.empty(min(_CHUNK_BYTES, byte_count - start), np.uint8)
            if context.is_main_process:
                chunk[:] = source.reshape(-1).view(np.uint8)[start : start + len(chunk)]
            context.broadcast_tensor(torch.from_numpy(chunk))
            if is_writer:
                file.write(chunk.data)
        file.flush()
        context.sum_over_ranks([0])  # a barrier
        return source if context.is_main_process else np.asarray(np.memmap(file, dtype, "r", shape=shape))


@contextmanager
def _open_machine_file(context: MultiProcessContext) -> Iterator[tuple[IO[bytes], bool]]:
    """Yields an empty file that the ranks above 0 share within a machine, and whether this rank must fill it.

    Each rank offers a file, and opens the first one that it can see. Every name is deleted before any data is written.
    """
    with ExitStack() as stack:
        with tempfile.NamedTemporaryFile(dir=get_temporary_directory()) as offered_file:
            host, path = socket.gethostname(), offered_file.name
            offers = context.gather_from_ranks((host, path))
            if not context.is_main_process:
                path = next(other for other_host, other in offers[1:] if other_host == host and Path(other).exists())
            file = stack.enter_context(Path(path).open("r+b"))
            first_reader = context.gather_from_ranks((host, path)).index((host, path))
        context.sum_over_ranks([0])  # a barrier
        yield file, context.rank == first_reader and not context.is_main_process
