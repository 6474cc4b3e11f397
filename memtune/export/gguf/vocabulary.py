"""A tokenizer and its chat template, as GGUF's keys."""

import json
import re
from collections.abc import Collection
from typing import Any

from gguf import TokenType

from memtune.data.tokens.text import TextEncoder
from memtune.errors import listing, notice
from memtune.export.gguf import CannotWrite
from memtune.export.gguf.splitting import SPACE, Splitting, find_splitting, merges_of

_BYTE = re.compile("<0x[0-9A-F]{2}>")
# Any of these ends an answer. The last three are meant for filling in code, so they are used only if the others are full.
_STOP_KEYS = (
    "eos_token_id",
    "eot_token_id",
    "eom_token_id",
    "fim_pad_token_id",
    "fim_rep_token_id",
    "fim_sep_token_id",
)
# llama.cpp stops at these too, by their names.
_KNOWN_STOPS = {
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
}  # fmt: skip
# llama.cpp's converter takes these for special, whatever the tokenizer says.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4 marks its thoughts and its calls with these. llama.cpp's parser finds them only if they are shown in an answer.
_SHOWN = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
_PHI_3 = re.compile("phi-?3", re.IGNORECASE)


class GgufVocabulary:
    """`chat` is a conversation as the template writes it, or None if there is no template. The run added `own_tokens`."""

    def __init__(self, tokenizer: Any, size: int, chat: str | None, own_tokens: Collection[str] = ()) -> None:
        self.tokenizer, self.size, self.chat, self.own_tokens = tokenizer, size, chat, own_tokens
        self.backend = json.loads(tokenizer.backend_tokenizer.to_str())
        self.splitting: Splitting = find_splitting(self.backend)
        self.added = [token for token in self.backend["added_tokens"] if token["id"] < size]
        self.is_sentencepiece = self.splitting.pre_tokenizer is None

    def _tokens(self, stop_ids: list[int]) -> tuple[list[str], list[int]]:
        """Returns each token's text and type. Embedding rows beyond the tokenizer's tokens get unused placeholders."""
        texts, kinds = [f"[PAD{number}]" for number in range(self.size)], [TokenType.UNUSED] * self.size
        for text, number in self.backend["model"]["vocab"].items():
            if number < self.size:
                is_byte = self.is_sentencepiece and _BYTE.fullmatch(text)
                texts[number], kinds[number] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
        for token in self.added:
            number, text = token["id"], token["content"]
            if kinds[number] == TokenType.BYTE:
                continue
            looks_special = _LOOKS_SPECIAL.fullmatch(text) and text not in self.own_tokens
            if text not in _SHOWN and (token["special"] or number in stop_ids or looks_special):
                kinds[number] = TokenType.UNKNOWN if number == self._unknown_id() else TokenType.CONTROL
            else:  # it is looked for in the text before that has its spaces marked
                text, kinds[number] = (
                    text.replace(SPACE, " ") if self.is_sentencepiece else text,
                    TokenType.USER_DEFINED,
                )
            texts[number] = text
        if len(set(texts)) < self.size:
            raise CannotWrite("two of its tokens have the same text")
        return texts, list(map(int, kinds))

    def _unknown_id(self) -> int | None:
        return self.tokenizer.unk_token_id if self.is_sentencepiece else None

    def _scores(self, texts: list[str]) -> list[float]:
        """SentencePiece merges the pair that makes the token with the highest score."""
        merges = merges_of(self.backend["model"])
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        return [-float(ranks.get(text, len(merges))) for text in texts]

    def _adds_space(self) -> bool:
        """Whether llama.cpp should add a leading space. It does so at the start and after every special token, or nowhere."""
        if self.splitting.adds_space != "first":
            return self.splitting.adds_space == "always"
        if self.chat and self.chat.startswith(tuple(token["content"] for token in self.added)):
            notice("Chats get the tokens that they were trained on. In llama.cpp, start a plain prompt with a space.")
            return False
        return True

    def _adds_bos(self) -> bool:
        """Whether llama.cpp should add BOS: only if a chat starts with one too. It then strips the template's, so there is one."""
        leading, bos = TextEncoder(self.tokenizer).leading, self.tokenizer.bos_token
        if leading not in ([], [self.tokenizer.bos_token_id]):
            raise CannotWrite("its tokenizer puts other tokens than its bos_token before a text")
        return bool(leading) and (self.chat is None or self.chat.startswith(bos))

    def _special_ids(self, stop_ids: list[int]) -> dict[str, int]:
        """Returns the special ids by key. EOS is the first stop, as a template may write it. With no BOS, llama.cpp takes token 11."""
        tokenizer = self.tokenizer
        stops = list(dict.fromkeys(number for number in (tokenizer.eos_token_id, *stop_ids) if number is not None))
        if not stops:
            raise CannotWrite("it has no token that ends a text")
        unknown = [number for number in stops[3:] if tokenizer.convert_ids_to_tokens(number) not in _KNOWN_STOPS]
        if left_over := tokenizer.convert_ids_to_tokens(unknown[3:]):
            notice(f"GGUF holds six stop tokens. Give llama.cpp the others with each request: {listing(left_over)}.")
        ids = dict(zip(_STOP_KEYS, stops[:3] + unknown, strict=False))
        ids["bos_token_id"] = stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids |= {"unknown_token_id": self._unknown_id(), "padding_token_id": tokenizer.pad_token_id}
        return {key: number for key, number in ids.items() if number is not None and number < self.size}

    def model_name(self, wanted: str) -> str:
        """In a model that is named Phi-3, and in no other, llama.cpp drops the spaces after special tokens."""
        strips_after = [token["content"] for token in self.added if token["rstrip"]]
        strips_before = [token["content"] for token in self.added if token["lstrip"]]
        needed = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
        if "<|assistant|>" in strips_after and needed <= {token["content"] for token in self.added}:
            return f"{wanted} (Phi-3)"
        patterns = [rf"{re.escape(text)}\s" for text in strips_after] + [
            rf"\s{re.escape(text)}" for text in strips_before
        ]
        if any(re.search(pattern, self.chat or "") for pattern in patterns):
            raise CannotWrite("its special tokens drop spaces that its chat template writes, and llama.cpp's do not")
        return _PHI_3.sub("Phi 3", wanted)

    def keys(self, stop_ids: list[int], architecture: str) -> dict[str, Any]:
        texts, kinds = self._tokens(stop_ids)
        keys: dict[str, Any] = {"tokens": texts, "token_type": kinds, "add_bos_token": self._adds_bos()}
        if self.is_sentencepiece:
            keys |= {"model": "llama", "scores": self._scores(texts), "add_space_prefix": self._adds_space()}
        else:
            keys |= {"model": "gpt2", "pre": self.splitting.pre_tokenizer}
        if not self.is_sentencepiece or architecture == "gemma4":  # for that, Ollama's own engine reads no scores
            keys["merges"] = list(map(" ".join, merges_of(self.backend["model"])))
        keys |= {"add_eos_token": False, **self._special_ids(stop_ids)}
        if len(stop_ids) > 1:
            keys["eos_token_ids"] = stop_ids  # Ollama's own engine reads these
        return {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
