import gzip
import io
import json
import tempfile

import pytest

from summ_ops.recipes.data.documents import convert_to_rows, list_files, read_file
from summ_ops.recipes.data.formats import ReadOptions

TEXT = "北京 rain.\nMore to come."


def read_texts(documents, column):
    return (row.get_text(column, "column=") for row in convert_to_rows(documents, column))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("NOTES", (TEXT + "\n\n").encode()),
        ("WINDOWS.TXT", (TEXT + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("packed.md.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("packed.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("rows.jsonl", json.dumps({"source": TEXT}).encode()),
    ],
)
def test_text_file_variants(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_texts(tmp_path / name, "source")) == [TEXT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.txt", "rain".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-5], "invalid or truncated gzip"),
        ("a.dat", b"source\nrain", "--format"),
        ("a.xlsx", b"PK", "export its sheet as CSV"),
        ("rows", b'{"source": "a"}\n{"source": "b"}', "looks like JSON Lines"),
    ],
)
def test_ambiguous_or_undecodable_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        list(read_file(tmp_path / name, ReadOptions()))


def test_directory_is_read_in_order_and_logs_skipped_files(tmp_path, capsys):
    (tmp_path / "b").mkdir()
    with pytest.raises(ValueError, match="has no file"):
        list_files([tmp_path], ReadOptions())
    for name in ("c.txt", "b/z.md", "a.txt", ".hidden.txt", "b/picture.png"):
        (tmp_path / name).write_text(name)
    assert list(read_texts(tmp_path, "source")) == ["a.txt", "b/z.md", "c.txt"]
    assert "picture.png" in capsys.readouterr().err


def test_each_document_type(tmp_path):
    (tmp_path / "a.txt").write_text("file")
    documents = ["a.txt", tmp_path / "a.txt", io.StringIO("\ufeffopen\r\n"), {"text": "row"}, {"text": None}]
    assert list(read_texts(documents, "text")) == ["a.txt", "file", "open", "row", ""]
    assert [list(read_texts(document, "text")) for document in ("text", io.StringIO("a\nb"))] == [["text"], ["a\nb"]]
    with pytest.raises(TypeError, match="document 2 must be"):
        list(read_texts(["a", b"b"], "text"))
    with pytest.raises(ValueError, match="document 1: no column 'text'"):
        list(read_texts([{"source": "a"}], "text"))


def test_any_open_text_file_is_one_document():
    with tempfile.NamedTemporaryFile("w+") as file:
        file.write("a\nb\n")
        file.seek(0)
        assert list(read_texts(file, "source")) == ["a\nb"]
    with pytest.raises(TypeError, match="open text file"):
        list(read_texts(io.BytesIO(b"a"), "source"))


def test_linked_directories_are_read_once(tmp_path):
    for name in ("notes/a.txt", "notes/z/b.txt", "outside/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"notes/more": "outside", "notes/same": "outside", "notes/b": "notes/z", "outside/cycle": "notes"}
    for link, destination in links.items():
        (tmp_path / link).symlink_to(tmp_path / destination)
    paths = list_files([tmp_path / "notes"], ReadOptions())
    assert paths == [tmp_path / "notes" / name for name in ("a.txt", "more/c.txt", "z/b.txt")]
