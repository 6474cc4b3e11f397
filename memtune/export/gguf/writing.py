"""Writing a model as one GGUF file, a tensor at a time."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from memtune.config.sizes import format_size
from memtune.data.chat.fitting import Fitter
from memtune.data.chat.template import ChatTemplate
from memtune.data.rows.forms import Conversation
from memtune.errors import UserError, listing, notice
from memtune.export.chat_defaults import template_with_defaults, with_fixed_thinking
from memtune.export.description import Vocabulary
from memtune.export.gguf import OWN_TYPES, CannotWrite, quantizer
from memtune.export.gguf.converter import converter_advice
from memtune.export.gguf.families import find_family
from memtune.export.gguf.ollama import USUAL_CONTEXT, modelfile, write_modelfile
from memtune.export.gguf.probe import check_architecture
from memtune.export.gguf.rope import rope_description
from memtune.export.gguf.settings import ignored_window, model_keys, sampling_keys
from memtune.export.gguf.tensors import converted, stays_in_fp32
from memtune.export.gguf.vocabulary import GgufVocabulary
from memtune.export.huggingface import plain_model
from memtune.export.weights import MergedTensors, trained_grid
from memtune.loading.model import ModelSpec
from memtune.methods.registry import method_of
from memtune.quant.grids import GRIDS
from memtune.quant.narrowing import narrowed
from memtune.runtime.files import scratch_beside, sync, writing
from memtune.runtime.progress import progress_bar

_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
_SIXTEEN_BITS = {Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


def _as_trained(model: ModelSpec) -> str:
    return "f32" if model.decoder.dtype == torch.float32 else "bf16"


def _logit_cap(whole: Any) -> float | None:
    """Gemma 3's class for images ignores its text tower's cap."""
    return None if whole.model_type == "gemma3" else getattr(whole.get_text_config(), "final_logit_softcapping", None)


def _encoded(name: str, tensor: torch.Tensor, kind: Kind) -> np.ndarray:
    lowest, highest = tensor.aminmax()
    if not (largest := torch.maximum(-lowest, highest)).isfinite():
        raise UserError(f"{name} has values that are not finite. Export an earlier checkpoint.")
    if kind == Kind.F16 and largest > torch.finfo(torch.float16).max:
        raise UserError(f"{name} has values that are too large for f16. Use --quantize bf16.")
    if kind in _SIXTEEN_BITS:
        return narrowed(tensor.contiguous(), _SIXTEEN_BITS[kind], name).view(torch.uint8).numpy()
    return gguf.quantize(tensor.contiguous().numpy(), kind)


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)


def _notice_other_thinking(template: ChatTemplate) -> None:
    """llama-server turns thinking on unless it is told otherwise, and Gemma 4's template leaves it off."""
    if isinstance(template.source, str):
        served = template.with_source("{%- set enable_thinking = true %}" + with_fixed_thinking(template.source))
        if served.render(_CHAT, as_prompt=True) != template.render(_CHAT, as_prompt=True):
            notice(
                "This chat template leaves thinking off, and llama-server turns it on. Run that with --reasoning off."
            )


class GgufExport:
    """A model to write as GGUF. The constructor refuses all that cannot be written, before any tensor is read."""

    def __init__(self, model: ModelSpec, vocabulary: Vocabulary) -> None:
        settings, self.plain = plain_model(model, torch.float32)
        whole = model.builder.parse(settings)
        self.model, self.config = model, whole.get_text_config()
        self.family = find_family(self.config)
        if model.config.model.trust_remote_code and "AutoModelForCausalLM" in settings.get("auto_map", {}):
            raise CannotWrite("it runs as code of its own")
        if self.plain.has_score_head:
            raise CannotWrite("it is a classifier")
        if not (self.plain.tied or self.family.can_untie):
            raise CannotWrite("its output head is not its embedding, and llama.cpp has no other in this family")
        if whole is not self.config:
            notice("The GGUF file has the text tower alone, so it cannot be shown images.")
        rope_keys, self.rope_tensors = rope_description(self.config, self.family)
        self.keys = model_keys(self.config, self.family, _logit_cap(whole)) | rope_keys
        self.sampling, self.window = (
            sampling_keys(model.generation_settings()),
            ignored_window(self.config, self.family),
        )
        if self.window:
            notice(f"llama.cpp has no sliding window for this model, so it is exact only up to {self.window:,} tokens.")
        self.shapes = {name: parameter.detach() for name, parameter in self.plain.named_parameters()}
        self._body = self.plain.embedding_path.removesuffix("embed_tokens")
        self.layout = dict(self._tensors(self.shapes.__getitem__))
        self._rounded_in_training = {
            key
            for name, like in self.shapes.items()
            if trained_grid(model, name) is GRIDS["q4_0"]
            for key, _ in self.converted(name, like)
        }
        if self._rounded_in_training and getattr(self.config, "linear_value_head_dim", 32) % 32:
            raise CannotWrite("llama.cpp reorders its delta net's heads, which would split the groups that q4_0 rounds")
        self._read_vocabulary(vocabulary)

    def _read_vocabulary(self, vocabulary: Vocabulary) -> None:
        if (tokenizer := vocabulary.tokenizer) is None or not hasattr(tokenizer, "backend_tokenizer"):
            raise CannotWrite("it has no tokenizer.json")
        if vocabulary.needs_defaults and (template := template_with_defaults(tokenizer, self.model.config.dataset)):
            tokenizer.chat_template = template
        stop_ids = [number for number in vocabulary.stop_ids(self.model) if number < len(tokenizer)]
        self.tokenizer, self.template, chat = tokenizer, None, None
        if tokenizer.chat_template:
            self.template = ChatTemplate(tokenizer, stop_tokens=tokenizer.convert_ids_to_tokens(stop_ids))
            stop_ids.insert(0, tokenizer.convert_tokens_to_ids(self.template.ending.token))
            chat = Fitter(self.template).fit(Conversation(_CHAT), as_prompt=True).text
            _notice_other_thinking(self.template)
        self.stop_ids = list(dict.fromkeys(stop_ids))
        self.vocabulary = GgufVocabulary(
            tokenizer, self.config.vocab_size, chat, self.model.config.dataset.special_tokens
        )
        self.tokenizer_keys = self.vocabulary.keys(self.stop_ids, self.family.architecture)

    def converted(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """What one of the model's tensors becomes in the file. One outside the text tower becomes nothing."""
        if name == self.plain.head_weight:
            yield "output.weight", tensor
        elif name.startswith(self._body):
            yield from converted(self.config, self.family, name.removeprefix(self._body), tensor)

    def _tensors(self, read: Callable[[str], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        plain = self.plain
        yield from self.rope_tensors.items()
        for name in self.shapes:
            if name == plain.head_weight or name.startswith(self._body):
                yield from self.converted(name, read(name))
        if plain.tied and not self.family.can_tie:
            yield "output.weight", read(plain.embedding_weight)

    def _kind(self, name: str, wanted: Kind) -> Kind:
        """After training for q4_0, the file has the very weights that it used. So what that did not round is not rounded here."""
        if stays_in_fp32(name, self.layout[name]):
            return Kind.F32
        if wanted == Kind.Q4_0 and self._rounded_in_training:
            return wanted if name in self._rounded_in_training else Kind[_as_trained(self.model).upper()]
        if self.layout[name].shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:  # its rows are not whole blocks
            return Kind.F16
        return Kind.Q8_0 if wanted == Kind.Q4_0 and name in _TABLES else wanted  # in 4 bits, they would cost the most

    def size(self, quantization: str) -> int:
        return sum(self._bytes(name, Kind[quantization.upper()]) for name in self.layout)

    def _bytes(self, name: str, wanted: Kind) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self._kind(name, wanted)]
        return self.layout[name].numel() // block * block_bytes

    def _describe(self, writer: gguf.GGUFWriter, name: str, quantization: str) -> None:
        writer.add_name(self.vocabulary.model_name(name))
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.keys.items():
            _add(writer, f"{self.family.architecture}.{key}", value)
        for key, value in self.sampling.items():
            writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
        for key, value in self.tokenizer_keys.items():
            _add(writer, key, value)
        if isinstance(template := self.tokenizer.chat_template, dict):
            writer.add_chat_template(
                [{"name": name, "template": with_fixed_thinking(text)} for name, text in template.items()]
            )
        elif template:
            writer.add_chat_template(with_fixed_thinking(template))

    def write(self, path: Path, name: str, quantization: str) -> None:
        wanted, writer = Kind[quantization.upper()], gguf.GGUFWriter(path, self.family.architecture)
        self._describe(writer, name, quantization)
        if unsuited := {key.split(".")[-2] for key in self.layout if self._kind(key, wanted) == Kind.F16 != wanted}:
            notice(f"Layers whose size does not suit {quantization} are not quantised: {listing(sorted(unsuited))}.")
        for key, shape in self.layout.items():
            writer.add_tensor_info(
                key, shape.shape, np.dtype("float32"), self._bytes(key, wanted), self._kind(key, wanted)
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            tensors = self._tensors(MergedTensors(self.model, self.shapes))
            for key, tensor in progress_bar(tensors, total=len(self.layout), desc="Writing", leave=False, delay=2):
                writer.write_tensor_data(_encoded(key, tensor, self._kind(key, wanted)))
                del tensor
        finally:
            writer.close()

    def modelfile(self, path: Path) -> str:
        added_bos = self.tokenizer.bos_token if self.tokenizer_keys["tokenizer.ggml.add_bos_token"] else ""
        stop_tokens = self.tokenizer.convert_ids_to_tokens(self.stop_ids)
        return modelfile(path, self.template, added_bos, stop_tokens, self._context(), self.sampling)

    def _context(self) -> int:
        """The trained length, or Ollama's usual one if that is longer and llama.cpp computes it as training did."""
        config, limits = self.model.config, [USUAL_CONTEXT, self.window or USUAL_CONTEXT]
        if "rope_factors_long.weight" in self.rope_tensors:  # any longer context would have the other frequencies
            limits.append(self.keys["rope.scaling.original_context_length"])
        trained = method_of(config).shape.longest_example(config.dataset.max_seq_len)
        return min(self.keys["context_length"], max(trained, min(limits)))


def write_gguf(target: Path, model: ModelSpec, vocabulary: Vocabulary, quantization: str | None) -> Path:
    """Write the model, and return the path of its Modelfile. The file gets its final name only once it is complete."""
    as_trained = _as_trained(model)
    quantization = quantization or as_trained
    try:
        export = GgufExport(model, vocabulary)
    except CannotWrite as error:
        raise CannotWrite(error.reason, converter_advice(model, target, quantization, as_trained)) from None
    is_own = quantization in OWN_TYPES
    written = quantization if is_own else as_trained
    size, text = export.size(written) + (0 if is_own else export.size("q8_0")), export.modelfile(target)
    with writing(target), contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(scratch_beside(target))
        except OSError as error:
            raise UserError(f"Cannot write in {target.parent}: {error.strerror}. Export elsewhere.") from error
        check_architecture(export.family.architecture, Path(folder))
        if size > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"The export takes {format_size(size)}, and {format_size(free)} is free there. Export elsewhere."
            )
        whole = Path(folder, "whole.gguf")
        export.write(whole, target.stem, written)
        if not is_own:
            quantizer.quantize(whole, Path(folder, "quantized.gguf"), quantization)
            whole = Path(folder, "quantized.gguf")
        sync(whole)
        if target.exists():
            raise UserError(f"Something else has written {target} meanwhile. Export to a new file.")
        whole.rename(target)
    return write_modelfile(target, text)
