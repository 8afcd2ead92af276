"""Static checks of a command line: its program, options, make targets and files must exist."""

import functools
import importlib.util
import itertools
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import typer

from summ_ops import backends
from summ_ops.recipes import cli
from tests.support.process import ROOT

COMMANDS = typer.main.get_command(cli.app).commands
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
_HELP = {
    "git": ["git", "clone", "-h"],
    "pip": [sys.executable, "-m", "pip", "install", "--help"],
    "pytest": [sys.executable, "-m", "pytest", "--help", "--noconftest"],
    "tensorboard": [sys.executable, "-m", "tensorboard.main", "--helpfull"],
}
_LAUNCHERS = "accelerate", "torchrun"
OTHER_PROGRAMS = *_HELP, *_LAUNCHERS


def split_commands(script):
    """Yields the tokens of each command in `script`, including any pipe or redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars="|&;>")
        words.whitespace_split = True
        yield from (
            list(part)
            for is_separator, part in itertools.groupby(words, lambda word: word in ("&&", ";"))
            if not is_separator
        )


def find_options(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w-])", text))


def get_command_options(*names):
    parameters = (parameter for name in names for parameter in COMMANDS[name].params)
    return {"--help"} | {option for parameter in parameters for option in (*parameter.opts, *parameter.secondary_opts)}


@functools.cache
def get_script_options(*patterns):
    """Returns the options that the files matching `patterns` register with argparse or pytest."""
    code = "".join(path.read_text(encoding="utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    return {"--help", *re.findall(r'(?:add_argument|addoption)\(\s*(?:"-\w", )?"(--[\w-]+)"', code)}


def get_tool_options():
    return get_script_options("benchmarks/**/*.py", "tests/**/*.py")


@functools.cache
def get_program_options(name):
    if name in _LAUNCHERS:
        from accelerate.commands.launch import launch_command_parser
        from torch.distributed.run import get_args_parser

        return set((get_args_parser if name == "torchrun" else launch_command_parser)()._option_string_actions)
    process = subprocess.run(_HELP[name], cwd=ROOT, capture_output=True, text=True)
    return find_options((process.stdout + process.stderr).replace("[no-]", ""))


def check_command(words):
    """Validates a command. Returns its `summ-ops` arguments if it runs that program, directly or through a launcher."""
    if "|" in words:
        return check_command(words[: words.index("|")]) or check_command(words[words.index("|") + 1 :])
    while words and (setting := re.fullmatch(r"export|([A-Z_]+)=(.*)", words[0])):
        if setting[1] == "SUMM_OPS_BACKEND":
            assert setting[2] in (backends.AUTO, *backends.BACKEND_NAMES), f"there is no backend {setting[2]}"
        words = words[1:]
    if not words:
        return None
    program, arguments = Path(words[0]).name or words[0], words[1:]
    assert program in CHECKS, f"{__file__} does not know the program {program}"
    return CHECKS[program](arguments)


def _assert_known_options(arguments, options, owner):
    unknown = find_options(" ".join(arguments)) - options
    assert not unknown, f"{owner} has no option {', '.join(sorted(unknown))}"


def _check_summ_ops(arguments):
    names = [name for name in arguments[:1] if not name.startswith("-")]
    assert set(names) <= COMMANDS.keys(), f"summ-ops has no command {names[0]}"
    _assert_known_options(arguments, get_command_options(*names), " ".join(["summ-ops", *names]))
    return arguments


def _check_python(arguments):
    match arguments:
        case ["-m", "summ_ops" | "pip" | "pytest" as name, *rest]:
            return CHECKS[name.replace("_", "-")](rest)
        case ["-m", module, *rest]:
            assert importlib.util.find_spec(module), f"there is no module {module}"
            if module.startswith(("benchmarks.", "tests.")):
                _assert_known_options(rest, get_tool_options(), module)
        case [script, *rest]:
            assert (ROOT / script).is_file(), f"there is no script {script}"
            _assert_known_options(rest, get_script_options(script), script)
    return None


def _check_launcher(name, arguments):
    start = next((i for i, word in enumerate(arguments) if word == "-m" or word.endswith(".py")), len(arguments))
    _assert_known_options(arguments[:start], get_program_options(name), name)
    return _check_python(arguments[start:])


def _check_make(arguments):
    makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
    for name, is_variable, value in (word.partition("=") for word in arguments):
        if is_variable:
            assert f"$({name})" in makefile, f"the Makefile has no variable {name}"
            _assert_known_options([value], get_tool_options() | get_program_options("pytest"), "make")
        else:
            assert re.search(rf"(?m)^{re.escape(name)}:", makefile), f"the Makefile has no target {name}"


def _check_pytest(arguments):
    _assert_known_options(arguments, get_tool_options() | get_program_options("pytest"), "pytest")
    for word in arguments:
        if word.startswith(("tests", "benchmarks")) and not re.search("[A-Z]{2}", word):
            assert any(ROOT.glob(word.partition("::")[0])), f"there are no tests at {word}"
    configured = [*_PROJECT["tool"]["pytest"]["ini_options"]["markers"], (ROOT / "benchmarks/conftest.py").read_text()]
    markers = {"and", "or", "not", *re.findall(r"(\w+)(?:\(.*?\))?: ", "\n".join(configured))}
    for expression in (value for option, value in itertools.pairwise(arguments) if option == "-m"):
        assert set(re.findall(r"\w+", expression)) <= markers, f"there is no marker {expression}"


def _check_pip(arguments):
    _assert_known_options(arguments, get_program_options("pip"), "pip")
    for word in arguments:
        assert not re.fullmatch(r"summ[-_]ops(\[.*\])?([<>=].*)?", word), "the project is not on PyPI"
        for extra in re.findall(r"\w+", "".join(re.findall(r"\[.*?\]", word))):
            assert extra in _PROJECT["project"]["optional-dependencies"], f"there is no extra {extra}"


CHECKS = {
    "summ-ops": _check_summ_ops,
    "python": _check_python,
    "python3": _check_python,
    "make": _check_make,
    "pytest": _check_pytest,
    "pip": _check_pip,
    "git": lambda arguments: _assert_known_options(arguments, get_program_options("git"), "git"),
    "tensorboard": lambda arguments: _assert_known_options(
        arguments, get_program_options("tensorboard"), "tensorboard"
    ),
    **{name: functools.partial(_check_launcher, name) for name in _LAUNCHERS},
    **dict.fromkeys(("cat", "cd", "source"), lambda arguments: None),
}
