"""Write one self-contained HTML page with the curves of one or more runs, and the settings in which they differ."""

import argparse
from pathlib import Path

from memtune.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--to", type=Path, metavar="FILE", help="default: report.html in the first run's folder")


def run(arguments: argparse.Namespace) -> None:
    from memtune.metrics.report import render

    page, target = render(arguments.runs), arguments.to or arguments.runs[0] / "report.html"
    try:
        target.write_text(page, "utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another file with --to.") from error
    print(target)
