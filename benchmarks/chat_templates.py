"""Whether each answer is trained as it is met at inference, for the chat templates in TRL's package and in any folders.

    python -m benchmarks.chat_templates [FOLDER ...]

It exits with status 1 if a template that `transformers` accepts breaks the rule in tests/support/chat_rule.py.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness import print_table
from memtune import UserError
from tests.support.chat_rule import CONVERSATIONS, breaches, inference_prompts, stop_tokens_of, tokenizer_for

_TRL = "trl==1.20.0"


def templates_of_trl(folder: str) -> Path:
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, _TRL], check=True)
    return Path(folder, "trl", "chat_templates")


def check(path: Path, rewrites: Counter[str]) -> str:
    template = path.read_text("utf-8")
    tokenizer, problems, rewritten = tokenizer_for(template), [], set()
    if not inference_prompts(tokenizer, CONVERSATIONS["one turn"]["messages"][:1]):
        return "refused by transformers"
    for name, row in CONVERSATIONS.items():
        try:
            found, kinds = breaches(tokenizer, stop_tokens_of(template), row)
        except UserError as error:
            found, kinds = [str(error)], set()
        problems += [f"{path.name}, {name}: {problem}" for problem in found]
        rewritten.update(kinds)
    rewrites.update(rewritten)
    for problem in problems:
        print(problem)
    return "break the rule" if problems else "obey the rule"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER", help="a folder of .jinja files")
    parser.add_argument("--without-trl", action="store_true", help="check only the folders")
    arguments = parser.parse_args()
    verdicts, rewrites = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folders = arguments.folders if arguments.without_trl else [templates_of_trl(scratch), *arguments.folders]
        for folder in folders:
            if not (paths := sorted(folder.rglob("*.jinja"))):
                parser.error(f"{folder} has no .jinja files")
            verdicts.update(check(path, rewrites) for path in paths)
    print(f"\n{verdicts.total()} templates, with {len(CONVERSATIONS)} conversations each:\n")
    print_table(["templates that", "count"], [list(item) for item in verdicts.most_common()])
    print_table(["written another way, with a notice", "templates"], [list(item) for item in rewrites.most_common()])
    sys.exit(1 if verdicts["break the rule"] else 0)


if __name__ == "__main__":
    main()
