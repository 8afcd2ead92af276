"""The contents of the wheel that is built from the sdist. `make install-check` installs and runs it."""

import ast
import importlib.metadata
import re
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from summ_ops.recipes import cli
from tests.docs.programs import COMMANDS
from tests.install import check
from tests.install.checkout import copy_checkout

pytestmark = pytest.mark.slow
LINKED_DIRECTORIES = "csrc", "kernels", "models", "recipes"


def build_distribution(distribution_type, source, directory):
    code = f"from setuptools import build_meta; build_meta.build_{distribution_type}({str(directory)!r})"
    process = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    (path,) = directory.iterdir()
    return path


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy_checkout(directory := tmp_path_factory.mktemp("source") / "checkout")
    return directory


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    sdist = build_distribution("sdist", checkout, tmp_path_factory.mktemp("sdist"))
    subprocess.run(["tar", "xf", sdist], cwd=(unpacked := tmp_path_factory.mktemp("unpacked")), check=True)
    with zipfile.ZipFile(
        build_distribution("wheel", next(unpacked.iterdir()), tmp_path_factory.mktemp("wheel"))
    ) as archive:
        yield zipfile.Path(archive)


def read_contents(wheel):
    return {name: wheel.root.read(name) for name in wheel.root.namelist() if re.match("summ_ops/.*[^/]$", name)}


def read_metadata(wheel):
    return importlib.metadata.PathDistribution(next(path for path in wheel.iterdir() if path.name != "summ_ops"))


def test_it_holds_every_source_file_and_no_other(checkout, wheel):
    paths = (
        path
        for directory in ("summ_ops", *LINKED_DIRECTORIES)
        for path in (checkout / directory).rglob("*")
        if path.is_file()
    )
    names = {path.relative_to(checkout).as_posix(): path for path in paths}
    expected = {"summ_ops/" + name.removeprefix("summ_ops/"): path.read_bytes() for name, path in names.items()}
    assert "summ_ops/kernels/triton/tuning.json" in expected
    assert read_contents(wheel).keys() == expected.keys()
    assert read_contents(wheel) == expected


def test_it_installs_one_package_and_one_command_on_any_platform(wheel):
    installed = read_metadata(wheel)
    assert {path.name for path in wheel.iterdir()} == {"summ_ops", f"summ_ops-{installed.version}.dist-info"}
    assert {point.name: point.load() for point in installed.entry_points} == {"summ-ops": cli.main}
    assert "Tag: py3-none-any" in installed.read_text("WHEEL")
    assert "Apache License" in installed.read_text("licenses/LICENSE")


def test_every_import_is_declared(wheel):
    """The test environment has additional packages, so no other test would detect an undeclared dependency."""
    nodes = (
        node
        for name, code in read_contents(wheel).items()
        if name.endswith(".py")
        for node in ast.walk(ast.parse(code))
    )
    imported = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
            imported |= {name.partition(".")[0] for name in names}
    declared = {
        canonicalize_name(requirement.name)
        for requirement in map(Requirement, read_metadata(wheel).requires)
        if not re.search("dev|peers", str(requirement.marker))
    }
    assert set(map(canonicalize_name, imported - sys.stdlib_module_names - {"summ_ops"})) <= declared


def test_install_check_runs_every_command():
    lines = "\n".join([*check.BASE_COMMANDS, *check.EXTRA_COMMANDS, *check.DEPENDENT_COMMANDS])
    assert set(re.findall(r"summ-ops (\w+)", lines)) == COMMANDS.keys()
