"""mpirun and srun start one run on several ranks. Their environment variables stand in for the launchers."""

import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
from torch.testing import assert_close

from summ_ops.models import load_model
from summ_ops.recipes.training.launchers import read_launcher_environment
from tests.support.files import assert_no_leak
from tests.support.process import ROOT
from tests.support.training_runs import PAIRS, train_tiny_model

LAUNCHERS = {
    "open-mpi": "OMPI_COMM_WORLD_SIZE={0} OMPI_COMM_WORLD_LOCAL_SIZE={0} OMPI_COMM_WORLD_RANK={1} "
    "OMPI_COMM_WORLD_LOCAL_RANK={1}",
    "mvapich": "MV2_COMM_WORLD_SIZE={0} MV2_COMM_WORLD_LOCAL_SIZE={0} MV2_COMM_WORLD_RANK={1} "
    "MV2_COMM_WORLD_LOCAL_RANK={1}",
    "mpich": "PMI_SIZE={0} MPI_LOCALNRANKS={0} PMI_RANK={1} MPI_LOCALRANKID={1}",
    "srun": "SLURM_STEP_NUM_TASKS={0} SLURM_STEP_TASKS_PER_NODE={0} SLURM_PROCID={1} SLURM_LOCALID={1}",
    "srun-pmi2": "PMI_SIZE={0} PMI_RANK={1} SLURM_STEP_TASKS_PER_NODE={0} SLURM_LOCALID={1}",
}
# Trains in two stages. With a step argument, every rank kills itself after that step of the first stage.
WORKER = """
import os, signal, sys
from pathlib import Path
import pytest
from summ_ops.recipes.checkpoint import holds_a_run
from tests.support.training_runs import PAIRS, call_after_step, train_tiny_model


directory = Path(sys.argv[1])
if sys.argv[2:]:
    call_after_step(pytest.MonkeyPatch(), int(sys.argv[2]), lambda _: os.kill(os.getpid(), signal.SIGKILL))
train_tiny_model(directory, 5, resume=holds_a_run(directory), valid=PAIRS[:4], **{options})
"""
OPTIONS = {"coverage_steps": 2, "save_every": 1, "dropout": 0.0, "optimizer": "adagrad", "learning_rate": 0.1}


def parse_variables(text):
    return dict(assignment.split("=") for assignment in text.split())


def translate_variables(text):
    with mock.patch.dict(os.environ, parse_variables(text), clear=True):
        return read_launcher_environment()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_variables_become_those_of_torchrun(launcher):
    assert translate_variables(LAUNCHERS[launcher].format(2, 1)) == parse_variables(
        "WORLD_SIZE=2 RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
    )


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "SLURM_NTASKS=4 SLURM_PROCID=0",  # a batch script
        f"{LAUNCHERS['srun'].format(2, 0)} SLURM_PTY_PORT=1",
        f"{LAUNCHERS['srun'].format(2, 1)} WORLD_SIZE=16",  # torchrun under srun
        f"{LAUNCHERS['open-mpi'].format(2, 1)} WORLD_SIZE=1",
        LAUNCHERS["open-mpi"].format(1, 0),
    ],
)
def test_a_single_process_and_torchrun_are_left_alone(variables):
    assert translate_variables(variables) == {}


def test_several_machines_need_the_address_of_rank_0():
    variables = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_PROCID=3 SLURM_LOCALID=1"
    with pytest.raises(ValueError, match="set MASTER_ADDR"):
        translate_variables(variables)
    assert translate_variables(f"{variables} MASTER_ADDR=first MASTER_PORT=7") == parse_variables(
        "WORLD_SIZE=4 RANK=3 LOCAL_RANK=1 MASTER_ADDR=first MASTER_PORT=7"
    )


def test_an_incomplete_environment_is_refused_before_any_write(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="OMPI_COMM_WORLD_RANK is not set"):
        train_tiny_model(tmp_path)
    assert not list(tmp_path.iterdir())


def run_ranks(launcher, arguments_by_rank):
    """Returns each rank's exit code and standard error."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = os.environ | {"MASTER_PORT": str(server.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER.format(options=OPTIONS), *map(str, arguments)],
            env=environment | parse_variables(LAUNCHERS[launcher].format(len(arguments_by_rank), rank)),
            cwd=ROOT,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, arguments in enumerate(arguments_by_rank)
    ]
    try:
        errors = [process.communicate(timeout=250)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, error) for process, error in zip(processes, errors, strict=True)]


@pytest.mark.thorough
def test_killed_ranks_leak_nothing_and_resume_under_another_launcher(tmp_path):
    pytest.importorskip("accelerate")
    results = run_ranks("open-mpi", [(tmp_path / "run", 2)] * 2)
    assert "on 2 cpu processes" in results[0][1], results
    assert all(exit_code for exit_code, _ in results)
    assert_no_leak(tmp_path / "run", tmp_path, PAIRS)
    results = run_ranks("srun", [(tmp_path / "run",)] * 3)
    assert not any(exit_code for exit_code, _ in results), results
    assert_no_leak(tmp_path / "run", tmp_path, PAIRS)
    expected = train_tiny_model(tmp_path / "single", 5, valid=PAIRS[:4], **OPTIONS)
    assert_close(load_model(tmp_path / "run").state_dict(), expected.weights)


@pytest.mark.thorough
def test_ranks_with_different_directories_are_refused(tmp_path):
    pytest.importorskip("accelerate")
    for _, error in run_ranks("mpich", [(tmp_path / "a",), (tmp_path / "b",)]):
        assert "need the same output_directory" in error
    assert not list(tmp_path.iterdir())
