"""Tiny random models, a tokenizer and data, made so that defaults cannot hide a fault."""

import copy
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot|>", "<|head|>", "<|/head|>", "[INST]", "[/INST]"]
WORDS = ["sky", "colour", "blue", "user", "assistant", "system", "tea", "one", "two"]
SHAPE = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip


def make_tokenizer(template=CHATML):
    """300 tokens, for a table of 320 rows. It adds BOS by itself, and its pad token is the end-of-turn token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(WORDS), " blue blue blue"] * 9, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<|im_end|>", chat_template=template
    )


def make_model(folder, family="llama", template=CHATML, norm_weight=1.0, **settings):
    """With a `text_config`, the model is the whole one, with its towers."""
    torch.manual_seed(0)
    if "text_config" in settings:
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **copy.deepcopy(settings)))
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **copy.deepcopy(SHAPE | settings)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(norm_weight if "norm" in name or "ln_" in name or name.endswith("scale") else 0.0, 0.1)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.fill_(0.75)
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_data(path, rows=23):
    """Answers of very different lengths, so that micro-batches differ widely in trained tokens."""
    draw = random.Random(0)

    def words(count):
        return " ".join(draw.choices(WORDS, k=count))

    return write_rows(path, [{"messages": exchange(words(3), words(draw.choice([1, 2, 30])))} for _ in range(rows)])
