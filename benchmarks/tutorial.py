"""The tutorial's steps on any two CSV files with the columns `text` and `category`: train, score, export as Q8_0, and
score that file in `llama-server`, which must be on the PATH. Run it from the checkout."""

import argparse
import csv
import json
import statistics
from pathlib import Path

from benchmarks.harness import hardware, print_table, run_memtune
from tests.support.llama_cpp import serving
from tests.support.tiny import write_rows


def _served_answers(model: Path, questions: list[str]) -> list[str]:
    """With the server's own settings, and no system prompt: the file's template must bring that."""
    with serving(model, context=1024, options="-np 1") as server:
        replies = [
            server.ask(
                "v1/chat/completions", messages=[{"role": "user", "content": text}], temperature=0, max_tokens=16
            )
            for text in questions
        ]
    return [reply["choices"][0]["message"]["content"].strip() for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, default=Path("memtune/data/demos/demo_tickets.csv"))
    parser.add_argument("--test", type=Path, default=Path("docs/tickets/test.csv"))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score only every Nth test row")
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmark-tutorial"))
    parser.add_argument("overrides", nargs="*", help="for the run")
    arguments = parser.parse_args()
    run, model = arguments.folder / "run", arguments.folder / "tickets.gguf"
    if not model.exists():
        settings = [f"dataset.source={arguments.train}", f"output_dir={run}", "overwrite=true", *arguments.overrides]
        print(run_memtune("run", "lora_finetune_single_device", "--config", "docs/tickets/tickets.yaml", *settings))
        run_memtune("export", run, "--to", model, "--quantize", "q8_0")
    with arguments.test.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:: arguments.every]
    test = write_rows(arguments.folder / "test.jsonl", rows)
    options = ["--metric", "exact_match", "--max-new-tokens", 16, "--against-base", "--json"]
    figures = json.loads(run_memtune("eval", run, f"dataset.source={test}", *options))
    answers = _served_answers(model, [row["text"] for row in rows])
    served = statistics.fmean(answer == row["category"] for answer, row in zip(answers, rows, strict=True))
    low, high = figures["intervals"]["exact_match"]
    scores = [
        f"{figures['base']['exact_match']:.1%}",
        f"{figures['exact_match']:.1%} ({low:.1%} to {high:.1%})",
        f"{served:.1%}",
    ]
    print(hardware())
    print_table(
        ["test rows", "before tuning", "`memtune eval` (95% interval)", "Q8_0 in `llama-server`"],
        [[len(rows), *scores]],
    )


if __name__ == "__main__":
    main()
