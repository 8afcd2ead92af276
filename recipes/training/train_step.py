"""A model with its optimizer: one optimizer step, or the losses of one validation batch, divided among the ranks."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from summ_ops.cuda_graphs import GraphPool, can_capture_graph
from summ_ops.models import Model, ModelOutput
from summ_ops.models.base import IGNORE_INDEX
from summ_ops.models.common.transformer import TransformerConfig, enable_checkpointing
from summ_ops.nn.padding import declare_valid_count
from summ_ops.recipes.data.batching import BatchSampler, BatchShape, RowIndices, split_microbatches
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.settings import Execution, Settings
from summ_ops.recipes.tasks.base import Collator
from summ_ops.recipes.training import distributed, optimization
from summ_ops.recipes.training.distributed import DistributedContext, OptimizerState
from summ_ops.recipes.training.execution import (
    choose_microbatch_tokens,
    compute_activation_budget,
    needs_gradient_checkpointing,
)
from summ_ops.recipes.training.graphs import BucketedStep
from summ_ops.recipes.training.transfers import Inputs, PendingValues, copy_to_device

MAX_TRAINING_BUCKETS, MAX_VALIDATION_BUCKETS = 16, 3  # each has a CUDA graph
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LOSS_WEIGHTS = "loss_weights"  # an input [3]: the target token count, and the weights of the two loss terms

type Microbatch = tuple[Inputs, bool]  # on the device, and whether it is the last of its batch


class LossSums(NamedTuple):
    """Sums over the target tokens of a batch."""

    token_count: float
    loss: float
    nll_loss: float
    coverage_loss: float


class StepMetrics(NamedTuple):
    sums: LossSums
    gradient_norm: float  # before clipping
    loss_scale: float

    @property
    def has_diverged(self) -> bool:
        """While the float16 loss scale exceeds 1, a gradient overflow only skips the step and lowers the scale."""
        return not (math.isfinite(self.sums.loss) and (math.isfinite(self.gradient_norm) or self.loss_scale > 1))


class TrainStep:
    """`train_batch` and `evaluate_batch` only queue work on the device. The `read_` methods wait for their metrics."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        execution: Execution,
        context: DistributedContext,
        examples: ExampleCache,
        validation_examples: ExampleCache | None = None,
        collator: Collator = ExampleCache.collate_batch,
    ) -> None:
        self.model, self.settings, self.context, self.collator = model, settings, context, collator
        self.examples, self.validation_examples, device = examples, validation_examples, context.device
        batch_limits = settings.batch_size, settings.batch_tokens
        self.batches = BatchSampler(examples.lengths, *batch_limits)
        self.validation_batches = (
            BatchSampler(validation_examples.lengths, *batch_limits) if validation_examples else None
        )
        # Batches are grouped by length, so a batch's own mean would give the tokens of short rows more weight.
        self._mean_source_tokens, self._mean_target_tokens = (examples.lengths.sum(0) / len(self.batches)).tolist()
        self.is_sharded = execution.shard and context.world_size > 1
        self.microbatch_tokens = choose_microbatch_tokens(model, device, execution)
        if isinstance(model.config, TransformerConfig):
            use_checkpointing = execution.gradient_checkpointing
            if self._exceeds_activation_budget(model.config) if use_checkpointing is None else use_checkpointing:
                enable_checkpointing(model)
        self.wrapped_model = context.wrap_model(model, shard=self.is_sharded)
        is_recurrent = not isinstance(model.config, TransformerConfig)
        self.uses_graphs = (
            is_recurrent and context.world_size == 1 and not self.microbatch_tokens and can_capture_graph(device)
        )
        fused = self.uses_graphs or (device.type == "cuda" and not self.is_sharded)
        self.optimizer = optimization.create_optimizer(list(model.parameters()), settings, fused=fused)
        self.autocast_dtype = _AUTOCAST_DTYPES.get(execution.mixed_precision)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.autocast_dtype == torch.float16)
        self._graphed_steps: dict[str, BucketedStep] = {}

    def capture_graphs(self) -> None:
        """Captures the training and validation steps, if `uses_graphs`. No weight or optimizer state changes."""
        if not self.uses_graphs:
            return
        device = self.context.device
        optimization.move_learning_rate_to_device(self.optimizer, device)
        steps = {
            "training": BucketedStep(
                lambda inputs: self._update_weights([(inputs, True)]),
                lambda inputs: self._update_weights([(inputs, True)], dry_run=True),
                functools.partial(self._collate_batch, self.examples),
                self.examples,
                self.batches.iterate_epoch(self.settings.seed, 0),
                MAX_TRAINING_BUCKETS,
                device,
            )
        }
        if self.validation_examples and self.validation_batches:
            steps["validation"] = BucketedStep(
                self._compute_loss_sums,
                self._compute_loss_sums,
                functools.partial(self._collate_batch, self.validation_examples),
                self.validation_examples,
                self.validation_batches.iterate_epoch(0, 0),
                MAX_VALIDATION_BUCKETS,
                device,
            )
        pool = GraphPool(device)
        for step in steps.values():
            step.warm_up(pool)
        torch.cuda.empty_cache()  # the pool cannot use the blocks that the warm-up left cached
        with optimization.allow_capture(self.optimizer):
            for step in steps.values():
                step.capture_graphs(pool)
        self._graphed_steps = steps

    def release_graphs(self) -> None:
        """Frees the graphs' memory pool now. They form a reference cycle with this object."""
        self._graphed_steps = {}

    def train_batch(self, batch: RowIndices, step: int, learning_rate: float) -> PendingValues:
        """Queues one optimizer step. It may diverge, so read its metrics before using or saving the weights."""
        self._seed_generators(0, step)
        optimization.set_learning_rate(self.optimizer, learning_rate)
        if graphed_step := self._graphed_steps.get("training"):
            return PendingValues(graphed_step(batch))
        return PendingValues(self._update_weights(self._load_microbatches(self.examples, batch)))

    def evaluate_batch(self, batch: RowIndices) -> PendingValues:
        """Queues the losses of a validation batch."""
        assert self.validation_examples
        self._seed_generators(1, int(batch[0]))  # the batch gets the same pretraining noise in every validation
        if graphed_step := self._graphed_steps.get("validation"):
            return PendingValues(graphed_step(batch))
        microbatches = self._load_microbatches(self.validation_examples, batch)
        return PendingValues(torch.stack([self._compute_loss_sums(inputs) for inputs, _ in microbatches]).sum(0))

    def read_step_metrics(self, pending: PendingValues) -> StepMetrics:
        *sums, gradient_norm, loss_scale = pending.read_values()
        return StepMetrics(LossSums(*self.context.sum_over_ranks(sums)), gradient_norm, loss_scale)

    def read_loss_sums(self, pending: PendingValues) -> LossSums:
        return LossSums(*self.context.sum_over_ranks(pending.read_values()))

    def get_weights(self) -> dict[str, Tensor]:
        """Every rank must call this. If the model is sharded, only the main process gets the weights."""
        return distributed.gather_weights(self.model) if self.is_sharded else dict(self.model.state_dict())

    def get_optimizer_state(self) -> OptimizerState:
        """As `get_weights`. The state is keyed by parameter name, so that a later stage can add a parameter."""
        if self.is_sharded:
            return distributed.gather_optimizer_state(self.model, self.optimizer)
        state = self.optimizer.state
        return {name: dict(state[weight]) for name, weight in self.model.named_parameters() if weight in state}

    def load_optimizer_state(self, saved_state: OptimizerState, loss_scale: dict[str, Any]) -> None:
        """A parameter with no saved state starts at step 0. torch's `set_optimizer_state_dict` would start it at 1."""
        state = self.optimizer.state_dict()
        for index, (name, weight) in enumerate(self.model.named_parameters()):
            if tensors := saved_state.get(name):
                if self.is_sharded:
                    tensors = {key: distributed.shard_like(weight, tensor) for key, tensor in tensors.items()}
                state["state"][index] = tensors
        if saved_state:
            self.optimizer.load_state_dict(state)
        if loss_scale:
            self.scaler.load_state_dict(loss_scale)

    def _exceeds_activation_budget(self, config: TransformerConfig) -> bool:
        max_length = int(self.examples.lengths.sum(1).max())
        token_count = max(max_length, min(self.microbatch_tokens or 0, max_length * self.settings.batch_size))
        shard_count = self.context.world_size if self.is_sharded else 1
        parameter_count = sum(weight.numel() for weight in self.model.parameters()) // shard_count
        budget_bytes = compute_activation_budget(self.context.device, parameter_count)
        return needs_gradient_checkpointing(config, token_count, budget_bytes)

    def _seed_generators(self, *key: int) -> None:
        """Dropout and noise depend only on the seed, the rank and `key`, so resuming needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, self.context.rank, *key]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.context.device.type == "cuda":
            with torch.cuda.device(self.context.device):
                torch.cuda.manual_seed(seed)

    def _load_microbatches(self, examples: ExampleCache, batch: RowIndices) -> Iterator[Microbatch]:
        """Yields this rank's part of a batch.

        Every rank must join the collectives of a forward pass, so one that has no rows left runs the shortest row
        with a loss weight of zero.
        """
        world_size, lengths = self.context.world_size, examples.lengths
        splits = [
            split_microbatches(batch[rank::world_size], lengths, self.microbatch_tokens) for rank in range(world_size)
        ]
        local_split = splits[self.context.rank]
        microbatch_count = max(map(len, splits)) if self.is_sharded else max(len(local_split), 1)
        for index in range(microbatch_count):
            is_placeholder = index >= len(local_split)
            rows = batch[[lengths[batch].sum(1).argmin()]] if is_placeholder else local_split[index]
            inputs = self._collate_batch(examples, rows)
            if is_placeholder:
                inputs[_LOSS_WEIGHTS].zero_()
            device_inputs = copy_to_device(inputs, self.context.device)
            declare_valid_count(device_inputs["attention_mask"], _count_true(inputs["attention_mask"]))
            yield device_inputs, index == microbatch_count - 1

    def _collate_batch(self, examples: ExampleCache, rows: RowIndices, shape: BatchShape | None = None) -> Inputs:
        inputs, world_size = self.collator(examples, rows, shape), self.context.world_size
        inputs["attention_mask"] = inputs["attention_mask"].bool()
        source_tokens, target_tokens = map(_count_true, (inputs["attention_mask"], inputs["labels"] != IGNORE_INDEX))
        weight = target_tokens * world_size / self._mean_target_tokens
        # `loss` includes the tagger's term, which is a mean over source tokens, so this corrects its weight.
        tagger_weight = source_tokens * world_size / (self._mean_source_tokens or 1) - weight
        return inputs | {_LOSS_WEIGHTS: torch.tensor([target_tokens, weight, tagger_weight], dtype=torch.float32)}

    def _update_weights(self, microbatches: Iterable[Microbatch], *, dry_run: bool = False) -> Tensor:
        """Runs forward, backward, clipping and the optimizer, with no host sync. Returns `StepMetrics`, flattened."""
        self.model.train()
        self.optimizer.zero_grad()
        smoothing = {"label_smoothing": self.settings.label_smoothing} if self.settings.label_smoothing else {}
        sums = []
        for inputs, is_last in microbatches:
            target_tokens, weight, tagger_weight = inputs[_LOSS_WEIGHTS].unbind()
            with contextlib.nullcontext() if is_last else self.context.skip_gradient_sync(self.wrapped_model):
                output = self._run_forward(self.wrapped_model, inputs | smoothing)
                loss = output.loss * weight
                if output.tagger_loss is not None:
                    loss = loss + output.tagger_loss * tagger_weight
                self.scaler.scale(loss).backward()
            sums.append(_sum_losses(output, target_tokens))
        if not dry_run:
            self.scaler.unscale_(self.optimizer)
        norm: Any = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.max_gradient_norm)
        if self.is_sharded:
            norm = norm.full_tensor()
        loss_scale = self.scaler.scale(torch.ones_like(target_tokens))  # `get_scale` would synchronize
        if dry_run:
            optimization.initialize_optimizer_state(self.optimizer, self.context.device)
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return torch.stack([*torch.stack(sums).sum(0).unbind(), norm.to(loss_scale), loss_scale])

    @torch.no_grad()
    def _compute_loss_sums(self, inputs: Inputs) -> Tensor:
        """Returns the fields of `LossSums`."""
        self.model.eval()
        # `importance` is derived from the target, which inference does not have.
        output = self._run_forward(self.model, {name: value for name, value in inputs.items() if name != "importance"})
        return _sum_losses(output, inputs[_LOSS_WEIGHTS][0])

    def _run_forward(self, module: torch.nn.Module, inputs: dict[str, Any]) -> Any:
        options = {name: value for name, value in inputs.items() if name not in ("input_ids", _LOSS_WEIGHTS)}
        dtype = self.autocast_dtype
        with torch.autocast(self.context.device.type, dtype) if dtype else contextlib.nullcontext():
            return module(inputs["input_ids"], **options)


def _count_true(host_mask: Tensor) -> int:
    return int(np.count_nonzero(host_mask.numpy()))


def _sum_losses(output: ModelOutput, target_tokens: Tensor) -> Tensor:
    means = torch.stack([loss.detach().float() for loss in output[:3] if loss is not None])
    return torch.nn.functional.pad(means, (1, 0), value=1) * target_tokens
