"""Which of llama.cpp's built-in tokenizers does what a tokenizer.json describes.

With the wrong one a model loads, and is given other tokens than it was trained on. So anything unknown is refused.
"""

from typing import Any, NamedTuple

from tokenizers.models import BPE

from memtune.errors import notice
from memtune.export.gguf import CannotWrite

SPACE = "\u2581"  # SentencePiece's mark for a space
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(letters: str, digits: str) -> str:
    word = rf"[{letters}]" if letters.count("\\") > 1 else letters
    return rf"{_CONTRACTIONS}|{_LEAD}{word}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# From the steps that split a text, and whether a word that is a token skips the merges, to llama.cpp's name.
PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_by_letters(r"\p{L}", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_by_letters(r"\p{L}", r"\p{N}{1,3}"),), False): "smaug-bpe",
    ((_by_letters(r"\p{L}", r"\p{N}"),), False): "qwen2",
    ((_by_letters(r"\p{L}\p{M}", r"\p{N}"),), False): "qwen35",
    ((_by_case("", r"\p{N}"),), True): "tekken",
    ((_by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),), False): "gpt-4o",
}
APPROXIMATED = ("tekken", "gpt-4o")


class Splitting(NamedTuple):
    pre_tokenizer: str | None  # None for SentencePiece, which has none
    adds_space: str = "never"  # before a text: `first`, or `always`, which is after each special token too


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None:
        return []
    if part["type"] == "Sequence":
        return [step for inner in part.get("normalizers") or part.get("pretokenizers") or [] for step in _steps(inner)]
    return [part]


def _unknown(step: dict[str, Any]) -> CannotWrite:
    return CannotWrite(f"its tokenizer has a {step['type']} step that is none of llama.cpp's")


def merges_of(model: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    return [(left, right) for left, right in pairs]


def _merges_make_every_token(backend: dict[str, Any]) -> bool:
    """If they do, as in gpt-oss, it makes no difference whether a word that is a token skips them."""
    vocabulary, added = backend["model"]["vocab"], {token["content"] for token in backend["added_tokens"]}
    merging = BPE(vocabulary, merges_of(backend["model"]))
    return all(len(merging.tokenize(text)) == 1 for text in vocabulary if text not in added)


def _byte_level(steps: list[dict[str, Any]], backend: dict[str, Any]) -> Splitting:
    splits = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits += ["words"] if step["use_regex"] else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            splits.append("digits")
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            splits.append(step["pattern"].get("Regex"))
        elif step["type"] != "NFC":  # llama.cpp does not compose accents, and nearly all text has them composed
            raise _unknown(step)
    ignores_merges = bool(backend["model"].get("ignore_merges"))
    exact, near = (PRE_TOKENIZERS.get((tuple(splits), ignores)) for ignores in (ignores_merges, not ignores_merges))
    if near and not exact and not _merges_make_every_token(backend):
        raise CannotWrite(f"its tokenizer has ignore_merges={ignores_merges}, and llama.cpp assumes the opposite")
    if (name := exact or near) is None:
        raise CannotWrite("its tokenizer splits text into words in a way that memtune knows no name for in llama.cpp")
    if name in APPROXIMATED:
        notice(
            "With this tokenizer, llama.cpp may split words that have combining marks, as in Hindi, in other places."
        )
    return Splitting(name)


def _sentencepiece(steps: list[dict[str, Any]]) -> Splitting:
    adds_space, marks_spaces = "never", False
    for step in steps:
        if step == {"type": "Prepend", "prepend": SPACE}:
            adds_space = "always"
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]:
            adds_space, marks_spaces = step["prepend_scheme"], True
        elif not (marks_spaces and step["type"] == "Split" and step["pattern"] == {"String": " "}):  # none is left
            raise _unknown(step)
    if not marks_spaces:
        raise CannotWrite("its tokenizer is neither byte-level nor SentencePiece")
    return Splitting(None, adds_space)


def find_splitting(backend: dict[str, Any]) -> Splitting:
    """`backend` is what a tokenizer.json holds."""
    model, steps = backend["model"], [*_steps(backend["normalizer"]), *_steps(backend["pre_tokenizer"])]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise CannotWrite("its tokenizer is not plain BPE")
    if any(step["type"] == "ByteLevel" for step in steps):
        return _byte_level(steps, backend)
    if not model.get("byte_fallback"):
        raise CannotWrite("its tokenizer has no tokens for bytes")
    return _sentencepiece(steps)
