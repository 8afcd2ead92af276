"""Options from a TOML file."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from summ_ops.recipes.data.formats.text import read_lines

CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"


def _read_config(context: typer.Context, name: str | None) -> str | None:
    """Makes the file's values the command's defaults, so that the command line overrides them."""
    if name is None:
        return None
    builtin_configs = {path.stem: path for path in sorted(CONFIG_DIRECTORY.glob("*.toml"))}
    path = Path(name) if Path(name).is_file() else builtin_configs.get(name, Path(name))
    if not path.exists() or path.is_dir():
        raise ValueError(f"--config {name!r} is neither a file nor one of: {', '.join(builtin_configs)}")
    try:
        with path.open("rb") as stream:
            values = tomllib.loads("".join(read_lines(stream, str(path), "utf-8")))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error

    options = {flag[2:]: option for option in context.command.params for flag in option.opts if flag.startswith("--")}
    del options["config"]
    context.default_map = {}
    for key, value in values.items():
        if not (option := options.get(key.replace("_", "-"))):
            hint = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(key, options, 1))
            raise ValueError(f"{path}: {context.info_name} has no option {key!r}{hint or '; see --help'}")
        items = value if option.multiple and isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError(f"{path}: {key} takes a single value")
        # A string is parsed as on the command line, which rejects 1.5 for an integer option.
        context.default_map[str(option.name)] = list(map(str, items)) if option.multiple else str(value)
    return name


ConfigOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.toml",
        help="Options from a file, or a paper's settings by name, such as pointer-generator.",
        callback=_read_config,
        is_eager=True,
    ),
]
