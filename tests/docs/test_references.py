"""The links, options, paths and commands that the manual's prose refers to exist."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import programs
from tests.docs.pages import PAGES, Page
from tests.support.process import ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=str)


def find_broken_links(page):
    def can_resolve(link):
        path = page.path.parent / unquote(link.path) if link.path else page.path
        if link.fragment and path.suffix == ".md" and path.exists():
            return unquote(link.fragment) in Page(path).list_anchors()
        return path.exists()

    return [link for link in page.list_links() if not urlsplit(link).scheme and not can_resolve(urlsplit(link))]


def find_unknown_options(page):
    """Another program's option counts only in a passage that names the program."""
    known = programs.get_command_options(*programs.COMMANDS) | programs.get_tool_options()
    known |= programs.get_script_options("examples/*.py")
    unknown = set()
    for passage in page.list_passages():
        if rest := programs.find_options(passage) - known:
            named = (name for name in programs.OTHER_PROGRAMS if re.search(rf"\b{name}\b", passage))
            unknown |= rest.difference(*map(programs.get_program_options, named))
    return unknown


def find_missing_paths(page):
    """Checks repository paths only. A path with capitals, such as `models/NAME.py`, is a placeholder and is skipped."""
    directories = "benchmarks|csrc|docs|examples|kernels|models|recipes|summ_ops|tests"
    paths = (span for span in page.list_code_spans() if re.fullmatch(rf"({directories})/[a-z0-9_./*-]*", span))
    return [path for path in paths if not any(ROOT.glob(path))]


@every_page
def test_links_resolve(page):
    assert not find_broken_links(page)


@every_page
def test_options_exist(page):
    assert not find_unknown_options(page)


@every_page
def test_paths_exist(page):
    assert not find_missing_paths(page)


@every_page
def test_commands_in_prose_exist(page):
    for span in page.list_code_spans():
        if re.match(rf"([A-Z_]+=\S+ )*({'|'.join(programs.CHECKS)}) ", span):
            for words in programs.split_commands(span):
                programs.check_command(words)


def test_every_page_under_docs_is_linked_from_another():
    linked = {(page.path.parent / urlsplit(link).path).resolve() for page in PAGES for link in page.list_links()}
    assert not {page.path.resolve() for page in PAGES if page.path.is_relative_to(ROOT / "docs")} - linked


def test_wrong_references_are_caught(tmp_path):
    (tmp_path / "other.md").write_text("# The `copy_loss` op, in full\n## Again\n## Again\n```sh\n# Comment\n```")
    (tmp_path / "page.md").write_text(
        "# Top\n[a](other.md#the-copy_loss-op-in-full) [b](other.md#again-1) [c](#top) [d](https://example.com/x)\n"
        '[e](other.md#comment) [f](#bottom) ![g](gone.png) <img src="gone.svg">\n\n'
        "`--no-stem`, `--beams`, `--use_fsdp`, `kernels/interface.py`, `kernels/gone.py`\n\naccelerate's `--multi_gpu`"
    )
    page = Page(tmp_path / "page.md")
    assert find_broken_links(page) == ["other.md#comment", "#bottom", "gone.png", "gone.svg"]
    assert find_unknown_options(page) == {"--beams", "--use_fsdp"}
    assert find_missing_paths(page) == ["kernels/gone.py"]
