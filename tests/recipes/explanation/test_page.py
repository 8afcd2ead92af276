import importlib.util
import json
import os
import shutil
from html.parser import HTMLParser

import pytest

from summ_ops.models import PointerNetwork, PointerNetworkConfig
from summ_ops.recipes import checkpoint
from summ_ops.recipes.utils.console import escape_control_characters
from tests.support.copy_model_factories import ARCHITECTURE_NAMES, ROW, make_untrained_model

LENGTH_OPTIONS = "--min-new-tokens", 6, "--max-new-tokens", 6


@pytest.fixture
def save_untrained_model(tmp_path):
    def save_model(name):
        checkpoint.save_checkpoint(tmp_path / name, *make_untrained_model(name))
        return tmp_path / name

    return save_model


class ParsedPage(HTMLParser):
    """Collects the tags, and the text of each paragraph keyed by its last CSS class."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self._current_texts = [], {}, None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "p":
            self._current_texts = self.texts.setdefault(dict(attributes)["class"].split()[-1], [])
            self._current_texts.append("")

    def handle_endtag(self, tag):
        self._current_texts = None if tag == "p" else self._current_texts

    def handle_data(self, data):
        if self._current_texts:
            self._current_texts[-1] += data


@pytest.mark.parametrize("search", [[], ["--do-sample", "--seed", 1, "--num-beams", 1]])
@pytest.mark.parametrize("name", ARCHITECTURE_NAMES)
def test_page_has_the_same_summaries_as_summarize(name, search, save_untrained_model, run_cli, write_jsonl, tmp_path):
    sources = [ROW["source"], "", "北京今天下雨。", "far " * 30, "one more"]
    arguments = (
        save_untrained_model(name),
        write_jsonl([ROW | {"source": source} for source in sources]),
        *LENGTH_OPTIONS,
        *search,
    )
    result = run_cli("explain", *arguments, "--html", tmp_path / "page.html", "--rows", 3)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "Wrote 3 rows" in result.stderr
    assert "omitted 2 more rows" in result.stderr
    texts = ParsedPage(tmp_path / "page.html").texts
    assert (
        texts["summary"]
        == [json.loads(row)["summary"] for row in run_cli("summarize", *arguments).stdout.splitlines()][:3]
    )
    assert texts["source"] == [sources[0], sources[2]]
    assert texts.get("knowledge") == ([ROW["knowledge"]] * 3 if name == "ms-pointer" else None)


@pytest.mark.parametrize(("options", "note"), [(["--truncate"], "Only the first 24 tokens"), ([], "read in chunks")])
def test_page_notes_truncation_and_chunking(options, note, save_untrained_model, run_cli, tmp_path):
    arguments = "--text", "Zork wins. " * 12, "--max-source-tokens", 24, *LENGTH_OPTIONS, *options
    run_cli("explain", save_untrained_model("copynet"), *arguments, "--html", tmp_path / "page.html")
    assert any(note in text for text in ParsedPage(tmp_path / "page.html").texts["note"])


def test_input_text_is_escaped(save_untrained_model, run_cli, write_jsonl, tmp_path):
    text = "</script><img src=x onerror=alert(1)> {{ 7*7 }} {% raw %} &lt; \"' <!-- "
    text += "\u202eשלום مرحبا 👩‍👩‍👧 𠮷 \0\x1b[0m\x7f"
    rows, path = write_jsonl([{"source": text, "knowledge": text}], "<b>{{7}}.jsonl"), tmp_path / "page.html"
    assert run_cli("explain", save_untrained_model("ms-pointer"), rows, *LENGTH_OPTIONS, "--html", path).exit_code == 0
    page = ParsedPage(path)
    assert page.texts["source"] == page.texts["knowledge"] == [escape_control_characters(text)]
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "b")] == ["script"]
    assert {value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")} == {
        "data:,"
    }


def test_usage_error_is_one_line_and_writes_nothing(save_untrained_model, run_cli, write_jsonl, tmp_path):
    PointerNetwork(PointerNetworkConfig(hidden_size=8)).save_pretrained(tmp_path / "points")
    rows, model, page = write_jsonl([ROW]), save_untrained_model("copynet"), tmp_path / "page.html"
    for arguments, message in [
        ([tmp_path / "points", rows, "--html", page], "train one of: pointer-generator, copynet"),
        ([model, rows, "--html", rows], "is also an input"),
        ([model, rows, "--html", page, "--rows", 0], "--rows"),
        ([model, rows, "--html", page, "--source", "text"], "Choose one with --source"),
        ([model, rows], "--html"),
    ]:
        result = run_cli("explain", *arguments)
        assert (result.exit_code, result.stderr.count("\n"), message in result.stderr) == (1, 1, True)
    assert not page.exists()


@pytest.fixture
def browser():
    executable = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not (executable and importlib.util.find_spec("playwright")):
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("needs playwright, and chromium-headless-shell or chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        yield browser


@pytest.mark.slow
def test_hover_focus_and_tap_highlight_source_words(browser, save_untrained_model, run_cli, write_jsonl, tmp_path):
    path, page = tmp_path / "page.html", browser.new_page(has_touch=True)
    run_cli("explain", save_untrained_model("ms-pointer"), write_jsonl([ROW]), *LENGTH_OPTIONS, "--html", path)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(path.as_uri())
    input_words = page.locator("article .input span").all_inner_texts()
    for action, word in zip(("hover", "focus", "tap"), page.locator(".summary span").all()[::2], strict=True):
        getattr(word, action)()
        expected = [text for text in input_words if text.lower() == word.inner_text().lower()]
        assert page.locator("article .copied").all_inner_texts() == expected != []
        assert "from the knowledge" in page.locator(".readout").inner_text()
        page.mouse.move(0, 0)
    assert (requests, errors) == ([path.as_uri()], [])
