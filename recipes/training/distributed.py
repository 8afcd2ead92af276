"""The ranks that train one model, under `torchrun`, `accelerate launch`, `mpirun` or `srun`.

Every rank runs the same code. The main process, rank 0, reads the data and writes every file.
"""

__lazy_modules__ = [
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.device_mesh",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
]

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.optim import Optimizer

from summ_ops.models.common.transformer import Layer
from summ_ops.recipes.settings import ConfigError
from summ_ops.recipes.training.launchers import read_launcher_environment
from summ_ops.recipes.utils.devices import choose_device
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

_BARRIER_TIMEOUT = timedelta(days=7)  # the main process may be tokenizing a large corpus
_SHARED_ERRORS = ConfigError, FloatingPointError, OSError, ValueError  # every rank raises these with the same type

type OptimizerState = dict[str, dict[str, Tensor]]  # by parameter name


class DistributedContext:
    """A single process, which needs no accelerate."""

    rank, world_size = 0, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Calls `function` on rank 0. Every rank gets its result, which holds only scalars, or raises its error."""
        return function()

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def gather_from_ranks[Value](self, value: Value) -> list[Value]:
        """Returns every rank's `value`, in rank order."""
        return [value]

    def wrap_model(self, model: nn.Module, *, shard: bool) -> nn.Module:
        """Moves `model` to the device, and returns the module to train. Its gradients are averaged over the ranks."""
        return model.to(self.device)

    def skip_gradient_sync(self, wrapped_model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Encloses each micro-batch but the last."""
        return contextlib.nullcontext()


class MultiProcessContext(DistributedContext):
    def __init__(self, device: torch.device) -> None:
        self._accelerator, self._cpu_group = _initialize_process_groups(cpu=device.type == "cpu")
        super().__init__(torch.device("cpu") if device.type == "cpu" else self._accelerator.device)
        self.rank, self.world_size = self._accelerator.process_index, self._accelerator.num_processes

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        if not self.is_main_process:
            result, error_index, message = self._broadcast_values(None, None, None)
            if message is not None:
                raise _SHARED_ERRORS[error_index](message)
            return result
        try:
            result = function()
        except BaseException as error:
            error_index = next((i for i, shared in enumerate(_SHARED_ERRORS) if isinstance(error, shared)), -1)
            message = error.args[0] if isinstance(error, ConfigError) else str(error)
            self._broadcast_values(None, error_index, f"rank 0 stopped: {error!r}" if error_index < 0 else message)
            raise
        self._broadcast_values(result, None, None)
        return result

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(sums, group=self._cpu_group)
        return sums.tolist()

    def gather_from_ranks[Value](self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value, self._cpu_group)
        return values

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrites a CPU `tensor` with that of rank 0."""
        dist.broadcast(tensor, 0, self._cpu_group)

    def wrap_model(self, model: nn.Module, *, shard: bool) -> nn.Module:
        if not shard:
            self._accelerator.free_memory()  # drops the previous stage's model
            return self._accelerator.prepare_model(model.to(self.device), device_placement=False)
        # The root owns the embeddings and the head, so a weight that is passed straight to the fused loss is gathered.
        # accelerate's own FSDP would fall back to DDP on a CPU, where this is tested.
        mesh = init_device_mesh(self.device.type, (self.world_size,))
        for module in [*(layer for layer in model.modules() if isinstance(layer, Layer)), model]:
            fully_shard(module, mesh=mesh)
        return model

    def skip_gradient_sync(self, wrapped_model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """FSDP still reduces after every micro-batch, or each rank would hold unsharded gradients."""
        is_replicated = isinstance(wrapped_model, nn.parallel.DistributedDataParallel)
        return self._accelerator.no_sync(wrapped_model) if is_replicated else contextlib.nullcontext()

    def _broadcast_values(self, *values: Any) -> list[Any]:
        buffer = list(values)
        dist.broadcast_object_list(buffer, 0, self._cpu_group, torch.device("cpu"))
        return buffer


def create_distributed_context(device: str | torch.device | None) -> DistributedContext:
    """Joins the launcher's process group, if there is one."""
    os.environ.update(read_launcher_environment())
    use_cpu = read_environment_flag("ACCELERATE_USE_CPU")
    device = device or ("cpu" if use_cpu or not torch.cuda.is_available() else "cuda")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return DistributedContext(choose_device(device))
    if str(device) not in ("cpu", "cuda"):
        raise ConfigError(f"`device` {device} would be shared by every rank; select GPUs with CUDA_VISIBLE_DEVICES")
    # Probing "cuda" itself would leave a CUDA context of every rank on the first GPU.
    gpu_index = int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
    return MultiProcessContext(choose_device(f"cuda:{gpu_index}" if str(device) == "cuda" else device))


def gather_weights(sharded_model: Any) -> dict[str, Any]:
    """Every rank must call this. Rank 0 gets the full tensors on the CPU, and the other ranks get nothing."""
    sharded_model.reshard()  # a forward pass with no backward leaves the root's weights gathered
    return get_model_state_dict(sharded_model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


def gather_optimizer_state(sharded_model: Any, optimizer: Optimizer) -> Any:
    """As `gather_weights`, for the `OptimizerState`."""
    sharded_model.reshard()
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    return get_optimizer_state_dict(sharded_model, optimizer, options=options).get("state", {})


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a tensor of the optimizer state. A scalar, such as the step count, is unchanged."""
    if tensor.shape != parameter.shape:
        return tensor
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


def read_environment_flag(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


@functools.cache
def _initialize_process_groups(*, cpu: bool) -> tuple[Any, Any]:
    """Returns the accelerator, and a gloo group for host values, whose collectives do not block a GPU."""
    with require_train_extra("accelerate", "training in several processes"):
        from accelerate import Accelerator, DistributedDataParallelKwargs

    if read_environment_flag("ACCELERATE_USE_DEEPSPEED") or read_environment_flag("ACCELERATE_USE_MEGATRON_LM"):
        raise ConfigError("DeepSpeed and Megatron are not supported; to save memory, use `shard`")
    # A stage may leave weights unused. `TrainStep` applies the precision, since accelerate's is fixed per process.
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    accelerator = Accelerator(cpu=cpu, mixed_precision="no", kwargs_handlers=handlers)
    if accelerator.num_processes == 1:
        raise ValueError("WORLD_SIZE is set without a launcher; unset it, or start with torchrun or accelerate launch")
    atexit.register(dist.destroy_process_group)
    return accelerator, dist.new_group(backend="gloo", timeout=_BARRIER_TIMEOUT)
