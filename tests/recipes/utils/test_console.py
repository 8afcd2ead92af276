import logging

import pytest

from summ_ops.recipes.utils.console import format_locations, logger


@pytest.mark.parametrize(("rank", "expected"), [("0", "100% [b]\\u000a\nfailed\n"), ("1", "failed\n")])
def test_messages_are_escaped_and_other_ranks_print_only_errors(rank, expected, monkeypatch, capsys):
    monkeypatch.setenv("RANK", rank)
    logger.info("100% [b]\n")
    logger.error("failed")
    assert capsys.readouterr() == ("", expected)


def test_logger_level_silences_messages(caplog, capsys):
    with caplog.at_level(logging.WARNING, "summ_ops.recipes"):
        logger.info("progress")
    assert capsys.readouterr().err == ""


def test_locations_share_their_prefix():
    assert format_locations([f"a.csv, line {number}" for number in (3, 7)]) == "a.csv, line 3, 7"
    assert format_locations([f"row {number}" for number in range(20)]).endswith("14, 15 and 4 more")
