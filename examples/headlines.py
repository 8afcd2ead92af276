"""Train a Chinese headline model from a spreadsheet export, score it, and show which words it copied.

    python examples/headlines.py OUT [--file news.csv] [--steps N]

The file has the columns 正文 and 标题. Without one, the script generates synthetic news.
"""

import argparse
import csv
import random
from pathlib import Path

from summ_ops.recipes import cli


def generate_news(path: Path, row_count: int) -> None:
    choose = random.Random(0).choice
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["正文", "标题"])
        for _ in range(row_count):
            company, town = ("".join(chr(choose(range(0x4E00, 0x9FA5))) for _ in range(2)) for _ in range(2))
            day, product = choose("一二三四五"), choose(["手机", "电动车", "耳机", "芯片"])
            writer.writerow(
                [f"本周{day}，{company}公司在{town}市召开发布会，推出了新款{product}。", f"{company}推出新款{product}"]
            )


def run_command(*arguments: object) -> None:
    """Equivalent to running `summ-ops` with these arguments in a shell."""
    if code := cli.run(list(map(str, arguments))):
        raise SystemExit(code)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
parser.add_argument("--file", type=Path)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--rows", type=int, default=2_000, help="the number of synthetic rows")
arguments = parser.parse_args()

arguments.out.mkdir(parents=True)
file, model = arguments.file or arguments.out / "news.csv", arguments.out / "model"
if not arguments.file:
    generate_news(file, arguments.rows)
columns = "--source", "正文", "--target", "标题"
run_command("train", "pointer-generator", file, *columns, "--out", model, "--max-steps", arguments.steps)
run_command("evaluate", file, *columns, "--model", model)  # use held-out rows for a meaningful score
run_command("explain", model, file, "--source", "正文", "--html", arguments.out / "copied.html")
