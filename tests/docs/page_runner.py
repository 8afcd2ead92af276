"""Runs a page's code blocks in order, in one directory."""

import contextlib
import io
import itertools
import json
import re
import shlex
import tempfile
from pathlib import Path
from unittest import mock

from summ_ops.recipes import cli
from tests.docs import files, programs
from tests.docs.pages import PAGES

# These are appended to each command, so they override the page's options.
_SHORT_RUN_OPTIONS = {
    "train": ["--max-steps", "4"],
    "pretrain": ["--max-steps", "4"],
    "problems": ["--rows", str(files.ROW_COUNT)],
}
_PLACEHOLDER = re.compile(r"\.\.\.|[A-Z][A-Z_]+(\.\w+|\.\.\.)?")


def run_page(page, bart):
    """Runs in the working directory, where the checkpoint `bart` replaces each BART on the Hub."""
    for name in {name for other in (page, *PAGES) for name in re.findall(r"facebook/bart[\w-]*", other.read_text())}:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(bart)
    for name in ("article.txt", "notes"):  # the Python blocks read these
        files.write_input(Path(name))
    variables = {}
    for block in page.list_blocks():
        try:
            _run_block(page, block, variables)
        except Exception as error:
            error.add_note(f"in the block at {page.path}:{block.line}")
            raise


def _run_block(page, block, variables):
    match block.language:
        case "python":
            exec(compile("\n" * block.line + block.code, page.path, "exec"), variables)
        case "sh":
            for words in programs.split_commands(block.code):
                _run_line(words)
        case "toml":
            with contextlib.chdir(tempfile.mkdtemp(dir=".")):  # the config may name different columns
                Path("config.toml").write_text(block.code, encoding="utf-8")
                _run_command(["train", "pointer-generator", "train.jsonl", "--out", "model", "--config", "config.toml"])
        case "json":
            json.loads(block.code)
        case "text":  # a formula, sample output or a usage line
            for line in re.findall(r"(?m)^summ-ops .*", block.code):
                programs.CHECKS["summ-ops"](line.split()[1:])
        case _:
            raise AssertionError(f"label the block python, sh, toml, json or text, not {block.language!r}")


def _run_line(words):
    """Validates any command, but runs only `summ-ops`: in this process, without a launcher, on the default backend."""
    arguments = programs.check_command(words)
    # The demo is too slow to run here, and `make install-check` runs it.
    if not arguments or arguments[0] == "demo" or any(map(_PLACEHOLDER.fullmatch, arguments)):
        return
    with contextlib.ExitStack() as stack:
        if words[0] == "cat":
            files.write_input(Path(words[1]))
            stack.enter_context(mock.patch("sys.stdin", stack.enter_context(Path(words[1]).open(encoding="utf-8"))))
        if arguments[-2:-1] == [">"]:
            *arguments, _, name = arguments
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(Path(name).open("w", encoding="utf-8"))))
        _run_command([word for word in arguments if word != "--shard"])


def _run_command(arguments):
    overrides = _SHORT_RUN_OPTIONS.get(arguments[0], [])
    if "--help" not in arguments:
        options = programs.COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:]).params
        for name in filter(None, map(options.get, ("model", "model_source", "book_model"))):
            if (
                not Path(name).exists()
                and (training_command := _find_training_command(name))
                and training_command != arguments
            ):
                _run_command(training_command)
        files.write_inputs(options)
        if options.get("coverage_steps"):
            overrides = [*overrides, "--coverage-steps", "1"]
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        code = cli.run([*arguments, *overrides])
    assert code == 0, f"summ-ops {shlex.join(arguments)}\n{messages.getvalue()}"


def _find_training_command(model):
    """Returns the manual's first command with `--out model`, since a page may use another page's checkpoint."""
    scripts = (block.code for page in PAGES for block in page.list_blocks() if block.language == "sh")
    lines = (words for script in scripts for words in programs.split_commands(script))
    return next(
        (programs.check_command(words) for words in lines if ("--out", model) in itertools.pairwise(words)), None
    )
