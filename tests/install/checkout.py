"""A clean copy of the checkout to build from, since setuptools ships whatever an earlier build left behind."""

import shutil

from tests.support.process import ROOT


def copy_checkout(directory):
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text(encoding="utf-8").split()]
    shutil.copytree(ROOT, directory, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
