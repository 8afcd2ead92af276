import pytest

from summ_ops.recipes.data.output_writer import write_rows
from summ_ops.recipes.data.rows import read_rows


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_written_rows_round_trip(tmp_path, name):
    rows = [{"text": "北京\n\x1b[31m\x9b\u2028", "half": "\ud83d", "nested": [1, None]}]
    write_rows(rows, tmp_path / name)
    assert [row.fields for row in read_rows(tmp_path / name)] == rows
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_error_before_the_first_row_leaves_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_rows((row.fields for row in read_rows(tmp_path / "missing.jsonl")), tmp_path / "out.jsonl")
    assert not list(tmp_path.iterdir())
