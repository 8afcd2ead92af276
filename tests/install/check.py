"""Installs the wheel as a user would, in a new environment outside the checkout, and runs every command there.

Arguments are further requirements for pip, such as torch==2.15.0. This file needs only the standard library.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from tests.install.checkout import copy_checkout
from tests.support.process import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
TINY = "--max-steps 2 --hidden-size 32"
BASE_COMMANDS = [
    "pip check",
    "summ-ops build",
    "summ-ops info",
    "summ-ops demo",
    f"summ-ops train pointer-generator rows.jsonl --out copier {TINY} --config pointer-generator --coverage-steps 1",
    "summ-ops summarize copier rows.jsonl --output summaries.jsonl",
    "summ-ops explain copier rows.jsonl --html copied.html",
    f"summ-ops pretrain bart rows.jsonl --out pretrained {TINY}",
    "summ-ops convert pretrained --to top-down --out long",
    "summ-ops summarize long rows.jsonl --max-new-tokens 4 --output long.jsonl",
]
# Ordered so that each command needs a package that no earlier command has installed.
EXTRA_COMMANDS = [
    "summ-ops evaluate summaries.jsonl --prediction summary",
    "summ-ops evaluate summaries.jsonl --prediction summary --metric bleu",
    "summ-ops problems tsp --points 5 --rows 8 --output tours.jsonl",
    f"summ-ops train top-down rows.jsonl --out adaptive {TINY} --pooling adaptive",
    "summ-ops summarize copier rows.parquet --output parquet.jsonl",
    f"torchrun --standalone --nproc-per-node 2 -m summ_ops train seq2seq rows.jsonl --out ddp {TINY} --device cpu",
    "python -c 'import summ_ops.integrations'",
]
# These read the output files of the commands above.
DEPENDENT_COMMANDS = [
    f"summ-ops train pointer-network tours.jsonl --out solver {TINY} --task tsp",
    "summ-ops draw solver tours.jsonl --svg tours.svg",
]


def run_command(command, *, check=True, **extra_environment):
    """Runs one of the environment's programs, without activating the environment."""
    print(f"\n$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | extra_environment
    process = subprocess.run([f"venv/bin/{program}", *arguments], env=environment, stderr=subprocess.PIPE, text=True)
    print(process.stderr, end="", file=sys.stderr, flush=True)
    if check and process.returncode:
        sys.exit(f"install-check: this failed: {command}")
    return process


def install_missing_package_and_retry(command):
    """Requires that `command` fails with the name of an extra and its package, and succeeds once that is installed."""
    suggestion = re.search(
        r"(?m)Error: .* the (\w+) extra, or: (pip install ([\w-]+))$", run_command(command, check=False).stderr
    )
    if not suggestion or suggestion[3] not in (re.match(r"[\w-]+", name)[0] for name in EXTRAS.get(suggestion[1], ())):
        sys.exit(f"install-check: this did not name the extra that it needs: {command}")
    run_command(f"{suggestion[2]} --quiet")
    run_command(command)


def prepare_inputs():
    """Writes the data files and returns the wheel's path. The build tools are installed outside the environment."""
    copy_checkout(Path("checkout"))
    run_command("pip install --quiet --target tools build pyarrow")
    run_command("python -m build --quiet checkout", PYTHONPATH="tools")  # builds the wheel from an sdist
    rows = ({"source": f"Café {n} opened in 北京 on day {n % 3}.", "target": f"Café {n} opens"} for n in range(20))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    code = 'from pyarrow import json, parquet; parquet.write_table(json.read_json("rows.jsonl"), "rows.parquet")'
    run_command(f"python -c '{code}'", PYTHONPATH="tools")
    return next(Path("checkout/dist").glob("*.whl"))


def check_install(requirements):
    venv.create("venv", with_pip=True)
    wheel = prepare_inputs()
    run_command(f"pip install --quiet {wheel} {shlex.join(requirements)}")
    for command in BASE_COMMANDS:
        run_command(command)
    for command in EXTRA_COMMANDS:
        install_missing_package_and_retry(command)
    for command in DEPENDENT_COMMANDS:
        run_command(command)

    run_command(f"pip install --quiet {wheel}[train,transformers,peers]")
    run_command("pip check")
    run_command("pip freeze")
    print("\ninstall-check: every command works")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="summ-ops-install-") as directory, contextlib.chdir(directory):
        check_install(sys.argv[1:])
