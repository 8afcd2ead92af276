"""Translates the environment of an MPI launcher or of Slurm into torchrun's, which torch and accelerate read."""

import os
from typing import NamedTuple

_DEFAULT_PORT = "29500"  # as in torchrun


class _Variables(NamedTuple):
    """The names of a launcher's environment variables."""

    world_size: str
    rank: str
    local_rank: str
    local_world_size: str


_TORCHRUN = _Variables("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# An MPI launcher comes first, since its processes inherit the variables of an enclosing Slurm job.
_LAUNCHERS = (
    _Variables(
        "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _Variables("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Variables("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
# Only srun sets these. SLURM_NTASKS is set in a batch script too, which is a single process.
_SRUN = _Variables("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")


def read_launcher_environment() -> dict[str, str]:
    """Returns the variables of torchrun that describe this process, or none if it is alone or has them already.

    Raises:
        ValueError: The launcher's variables are incomplete, or do not show where rank 0 runs.
    """
    is_shell = "SLURM_PTY_PORT" in os.environ  # `srun --pty bash`, whose commands are single processes
    candidates = _TORCHRUN, *_LAUNCHERS, *(() if is_shell else (_SRUN,))
    launcher = next((variables for variables in candidates if os.environ.get(variables.world_size)), _TORCHRUN)
    if launcher is _TORCHRUN or (world_size := os.environ[launcher.world_size]) == "1":
        return {}
    if not (rank := os.environ.get(launcher.rank)):
        raise ValueError(f"{launcher.world_size} is {world_size}, but {launcher.rank} is not set")
    local_variables = launcher
    if launcher.local_rank not in os.environ and _SRUN.local_rank in os.environ:  # `srun --mpi=pmi2`
        local_variables = _SRUN
    is_one_machine = os.environ.get(local_variables.local_world_size) == world_size
    if not (address := os.environ.get("MASTER_ADDR") or ("127.0.0.1" if is_one_machine else None)):
        raise ValueError(
            f"{launcher.world_size} is {world_size}, and the ranks may be on several machines; set MASTER_ADDR to "
            "the host name of rank 0, or WORLD_SIZE=1 for independent runs"
        )
    return {
        _TORCHRUN.world_size: world_size,
        _TORCHRUN.rank: rank,
        _TORCHRUN.local_rank: os.environ.get(local_variables.local_rank, rank),
        **({_TORCHRUN.local_world_size: world_size} if is_one_machine else {}),
        "MASTER_ADDR": address,
        "MASTER_PORT": os.environ.get("MASTER_PORT") or _DEFAULT_PORT,
    }
