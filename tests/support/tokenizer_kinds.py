"""Tiny tokenizers of each kind that the families come with, trained on text that tells the kinds apart."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.tiny import CHATML, SPECIAL

TEXTS = [
    "The sky's BLUE, isn't it? 1234567 and 12 345.",
    "helloWorld  two   spaces\n\n\nlines\ttab \r\n x/y//z",
    "naïve café 日本語 🙂 नमस्ते",
    " leading and trailing  ",
    "def f(x):\n    return x+100  # don't\n",
]


def _wrapped(backend, template, **special):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template, **special
    )


def byte_level(splits, ignores_merges, template=CHATML):
    """Its merges are learned from whole texts, so they would cross any split that llama.cpp left out."""
    backend = Tokenizer(models.BPE(ignore_merges=ignores_merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        TEXTS,
        trainers.BpeTrainer(vocab_size=480, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False),
    )
    steps = [
        pre_tokenizers.Digits(True) if split == "digits" else pre_tokenizers.Split(Regex(split), "isolated")
        for split in splits
        if split != "words"
    ]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex="words" in splits)]
    )
    backend.add_tokens(["<think>"])
    return _wrapped(backend, template)


def sentencepiece(kind, template=CHATML):
    """`gemma` adds no space before a text. `llama2` and `phi3` add one after special tokens too, and `mistral` not."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = marks = normalizers.Replace(" ", "▁")
    bytes_ = [f"<0x{value:02X}>" for value in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=[*SPECIAL, "<unk>", *bytes_], show_progress=False)
    backend.train_from_iterator([f" {text}" for text in TEXTS if text.isascii()], trainer)
    described = json.loads(backend.to_str())
    described["added_tokens"] = [token for token in described["added_tokens"] if token["content"] not in bytes_]
    backend = Tokenizer.from_str(json.dumps(described))
    if kind == "mistral":
        backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma":
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marks])
    if kind == "phi3":
        stripping = [
            AddedToken(text, rstrip=True, normalized=False) for text in ("<|user|>", "<|assistant|>", "<|end|>")
        ]
        backend.add_special_tokens(["<|endoftext|>", *stripping])
        template = (
            "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
            "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
        )
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _wrapped(backend, template, unk_token="<unk>")
