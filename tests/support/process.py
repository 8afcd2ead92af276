"""Runs Python in a subprocess, for tests of behavior that depends on the environment at start-up."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(code, **environment):
    """Runs `code` from the repository root. A variable given as None is removed."""
    merged = os.environ | {"SUMM_OPS_BACKEND": None} | environment
    variables = {name: str(value) for name, value in merged.items() if value is not None}
    return subprocess.run([sys.executable, "-c", code], env=variables, cwd=ROOT, capture_output=True, text=True)
