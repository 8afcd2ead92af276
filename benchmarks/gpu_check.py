"""Runs the tests and the benchmarks on a GPU, from a bare checkout, in under nine minutes."""

import dataclasses
import re
import sys

from benchmarks.gpu.stage_runner import ROOT, Phase, Stage, create_parser, parse_arguments, run_phases
from benchmarks.harness.cases import REDUCE_OVERHEAD

WARM_UP_SECONDS = 60  # the maximum reservation of a phase that has only optional stages
OFFSET_TESTS = "tests/kernels/test_triton_offsets.py"
STEP_COUNTS = "benchmarks/models/test_step_counts.py"
BART_BENCHMARKS = "benchmarks/models/test_bart.py"
TRAINING_STEP = "benchmarks/models/test_pointer_generator.py::test_pointer_generator"
MAIN_OPS = ("pointer_attention", "copy_loss", "window_attention", "attention_options", "segment_attention")
# The training step is last: its rows take the longest, and their strongest baseline has a later stage.
MAIN_BENCHMARKS = [*(f"benchmarks/test_{name}.py::test_{name}" for name in MAIN_OPS), TRAINING_STEP]


def find_sanitizer_tests():
    """Returns node ids found in the source text, because collecting every test under the sanitizer is slow."""
    return [
        f"{path.relative_to(ROOT)}::{name}"
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        for name in re.findall(r"^def (test_for_the_sanitizer\w*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    ]


def create_sanitizer_stage(tool):
    """With torch's caching allocator disabled, the sanitizer knows the bounds of each tensor."""
    launcher = f"compute-sanitizer --tool {tool} --error-exitcode 1 --report-api-errors no --launch-timeout 0".split()
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Stage(f"sanitizer {tool}", find_sanitizer_tests(), launcher=launcher, environment=environment)


def create_benchmark_stage(name, arguments, **fields):
    return Stage(name, arguments, dry_run_arguments=["--smoke"], **fields)


def create_warm_up_stage(stage, workers, compile_threads=1):
    """Forces the Triton backend: only its kernels need a warm-up, and it does not wait for the CUDA build."""
    return create_benchmark_stage(
        f"warm-up for {stage.name}",
        [*stage.arguments, "--warm-up"],
        workers=workers,
        distribution="load",
        optional=True,
        environment={"SUMM_OPS_BACKEND": "triton", "TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads)},
    )


def create_phases():
    """A stage that measures time is alone in its phase. The reservations add up to the default deadline.

    The reduce-overhead baseline compiles for longer than all others, so it has its own stages after the first verdict.
    The stages select it by marker, which leaves `-k` to the user.
    """
    main_rows = create_benchmark_stage("main rows", [*MAIN_BENCHMARKS, "-m", "gpu_target and not reduce_overhead"])
    reduce_overhead_rows = create_benchmark_stage(
        f"main rows ({REDUCE_OVERHEAD})", [TRAINING_STEP, "-m", "gpu_target and reduce_overhead"]
    )
    target_arguments = ["benchmarks", "-m", "gpu_target", f"--ignore={STEP_COUNTS}", f"--ignore={BART_BENCHMARKS}"]
    target_arguments += [f"--deselect={benchmark}" for benchmark in MAIN_BENCHMARKS]
    target_rows = create_benchmark_stage("target rows", target_arguments)
    other_rows = create_benchmark_stage(
        "other rows",
        ["benchmarks", "-m", "not download", f"--ignore={STEP_COUNTS}"],
        optional=True,
        resumes=[stage.name for stage in (main_rows, reduce_overhead_rows, target_rows)],
    )
    first_stages = [
        create_warm_up_stage(main_rows, workers=16),
        Stage("quick tests", find_sanitizer_tests(), workers=2, optional=True),
    ]
    test_stages = [
        Stage("device tests", ["tests", "--on-device", f"--ignore={OFFSET_TESTS}"], workers=14),
        create_sanitizer_stage("memcheck"),
        create_sanitizer_stage("racecheck"),
        create_benchmark_stage("step counts", [STEP_COUNTS]),
        create_warm_up_stage(reduce_overhead_rows, workers=2, compile_threads=4),
        create_warm_up_stage(target_rows, workers=3),
    ]
    return [
        Phase(first_stages, WARM_UP_SECONDS, max_seconds=WARM_UP_SECONDS),
        Phase([main_rows], 90),
        Phase(test_stages, 175),
        Phase([reduce_overhead_rows], 55),
        Phase([target_rows], 80),
        Phase([Stage("offset tests", [OFFSET_TESTS])], 49),
        Phase([other_rows], 1),
    ]


def select_stages(phases, patterns):
    """Returns `phases` reduced to the stages whose names contain one of `patterns`."""
    selected = []
    for phase in phases:
        if stages := [stage for stage in phase.stages if any(pattern in stage.name for pattern in patterns)]:
            is_optional = all(stage.optional for stage in stages)
            seconds = min(phase.reserved_seconds, WARM_UP_SECONDS) if is_optional else phase.reserved_seconds
            selected.append(dataclasses.replace(phase, stages=stages, reserved_seconds=seconds))
    return selected


def main():
    parser, phases = create_parser("gpu-check", __doc__), create_phases()
    parser.add_argument(
        "--only", action="append", metavar="TEXT", help="run only the stages whose names contain TEXT; repeatable"
    )
    arguments, pytest_options, output_directory = parse_arguments(parser)
    for pattern in arguments.only or ():
        if not select_stages(phases, [pattern]):
            names = ", ".join(stage.name for phase in phases for stage in phase.stages)
            parser.error(f"--only {pattern!r} matches no stage. The stages are: {names}")
    phases = select_stages(phases, arguments.only or [""])
    passed = run_phases(phases, output_directory, arguments.seconds, arguments.dry_run, pytest_options)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
