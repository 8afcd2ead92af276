"""The `summ-ops` command."""

__lazy_modules__ = ["torch", "summ_ops", "summ_ops.kernels", "summ_ops.recipes.demo"]

import re
import signal
import sys
from collections.abc import Sequence

import torch
import typer

from summ_ops import __version__, backends
from summ_ops.kernels import native
from summ_ops.recipes.cli.evaluate import evaluate_predictions
from summ_ops.recipes.cli.explain import explain_summaries
from summ_ops.recipes.cli.geometry import draw_solutions, generate_problems
from summ_ops.recipes.cli.options import reject_repeated_inputs
from summ_ops.recipes.cli.process import StandaloneProcess, load_torch
from summ_ops.recipes.cli.summarize import summarize_documents
from summ_ops.recipes.cli.train import convert, pretrain, train
from summ_ops.recipes.demo import run_demo
from summ_ops.recipes.utils.console import format_count, logger

app = typer.Typer(add_completion=False, help="Train, run and score summarization models on fused kernels.")
app.command("train")(train)
app.command("pretrain")(pretrain)
app.command("convert")(convert)
app.command("summarize")(summarize_documents)
app.command("evaluate")(evaluate_predictions)
app.command("explain")(explain_summaries)
app.command("problems")(generate_problems)
app.command("draw")(draw_solutions)


@app.command("demo")
def show_demo(context: typer.Context) -> None:
    """Time the ops, then train a small model that copies names. Needs no network."""
    load_torch(context)
    run_demo()


@app.command("info")
def show_info(context: typer.Context) -> None:
    """Show which backends are available, and why the others are not."""
    load_torch(context)
    print(f"summ_ops {__version__}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    print(f"CPU: {native.get_instruction_set()}, {format_count(torch.get_num_threads(), 'thread')}")
    print(f"GPU: {', '.join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or 'none'}")
    for name in backends.BACKEND_NAMES:
        reason = backends.get_unavailable_reason(name)
        if name == "triton" and not reason and not torch.cuda.is_available():
            reason = "there is no GPU"
        print(f"Backend {name}: {f'unavailable: {reason}' if reason else 'works'}")
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        try:
            print(f"Tensors on {device} use: {backends.get_default_backend(device, torch.float32)}")
        except RuntimeError as error:
            print(f"Tensors on {device} fail: {error}")


@app.command("build")
def build_kernels() -> None:
    """Compile the C++ kernels, and on a GPU machine the CUDA kernels, so that later runs need no compiler."""
    try:
        print(native.build_cpu_library())
        is_forced = backends.get_requested_backend() == "cuda"
        if (is_forced or torch.cuda.is_available()) and (reason := backends.get_unavailable_reason("cuda")):
            if is_forced:
                raise native.BuildError(reason)
            print(f"The CUDA kernels were not built: {reason}", file=sys.stderr)
    except native.BuildError as error:
        # The logger would escape the line breaks in the compiler's output.
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from error


def run(arguments: Sequence[str], *, process: StandaloneProcess | None = None) -> int:
    """Runs a `summ-ops` command in this process. A usage or input error is printed as one line on standard error.

    Args:
        arguments: The command line, without the program name.
        process: Set by the `summ-ops` executable, to let the command change process-wide settings.

    Returns:
        The exit code: 0 on success, and 1 after a usage or input error.
    """
    try:
        reject_repeated_inputs(arguments)
        return app(list(arguments) or ["--help"], prog_name="summ-ops", standalone_mode=False, obj=process) or 0
    except OSError as error:
        logger.error(f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}")
    except (FloatingPointError, ModuleNotFoundError, ValueError) as error:
        logger.error(f"Error: {error}")
    except typer.TyperException as error:
        logger.error(f"Error: {error.format_message()} See --help.")
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch reports a failed allocation as a generic RuntimeError.
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        logger.error("Error: out of memory. Use fewer beams, a smaller --batch-size or model, or shorter texts")
    return 1


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # raises KeyboardInterrupt, so open files are flushed
    sys.exit(run(sys.argv[1:], process=StandaloneProcess()))
