"""Talking to a trained model or adapter."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from memtune.data import image_marks
from memtune.data.batch import PackedBatch
from memtune.data.chat import answers
from memtune.data.chat.fitting import Fitter
from memtune.data.chat.template import ChatTemplate
from memtune.data.forms import Conversation
from memtune.data.image_processors import open_processor
from memtune.data.rows import BadRow
from memtune.data.turns import Message
from memtune.engine.units import Units
from memtune.engine.weights import ResidentWeights
from memtune.errors import UserError
from memtune.export.results import open_result
from memtune.runtime.device import claim_device, has_native_bf16
from memtune.runtime.memory import host_capacity


class Chat:
    def __init__(
        self,
        source: str,
        device_name: str = "auto",
        trust_remote_code: bool = False,
        base: str | None = None,
        with_images: bool = False,
    ) -> None:
        result, device = open_result(source, trust_remote_code, base), claim_device(device_name)
        result.config.matmul_dtype = "auto"  # it answers as its export will
        self.processor = open_processor(result.config.model) if with_images else None
        if with_images and not self.processor:
            raise UserError("memtune cannot show this model images. Leave out --image.")
        model = result.model(with_images)
        # One token at a time cannot hide the cost of converting weights, so convert them once if there is room.
        roomy = 4 * sum(shape.nbytes for shape in model.shapes.values()) < host_capacity()
        if device.type == "cpu" and not has_native_bf16(device) and roomy:
            result.config.dtype = "fp32"
            model = result.model(with_images)
        vocabulary = result.vocabulary()
        if vocabulary.tokenizer is None:
            raise UserError(f"{source} has no tokenizer, so there is nothing to ask it with.")
        self.tokenizer, self.stop_ids, self.decoder = (
            vocabulary.tokenizer,
            vocabulary.stop_ids(model),
            model.decoder.eval(),
        )
        # It is asked as it was trained.
        self.system_prompt, self.variables = (
            result.config.dataset.system_prompt,
            result.config.dataset.chat_template_kwargs,
        )
        tensors, weights = model.tensors(device), ResidentWeights(device)
        for unit in Units(self.decoder).all:
            weights.load(unit, tensors)
        self.decoder.place_constants(device)
        self.device = device
        has_trained_template = result.checkpoint or model.adapter
        if self.processor and not has_trained_template:
            self.tokenizer.chat_template = self.processor.chat_template() or self.tokenizer.chat_template

    def reply(
        self,
        messages: list[Message],
        max_new_tokens: int,
        temperature: float = 0.0,
        raw: bool = False,
        images: Sequence[str] = (),
    ) -> Iterator[str]:
        """The answer, in pieces as it is written. With `raw`, or no chat template, the last text is continued."""
        paths = [Path(name) for name in images]
        try:
            image_texts = self.processor.texts(paths) if self.processor and paths else []
        except BadRow as error:
            raise UserError(f"Cannot ask this question: {error}.") from error
        image_token, messages = self.processor.token if self.processor else "", [dict(message) for message in messages]
        if raw or not self.tokenizer.chat_template:
            prompt = self.tokenizer("".join(image_texts) + messages[-1]["content"])["input_ids"]
        else:
            if self.system_prompt and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self.system_prompt}, *messages]
            try:
                image_marks.place(messages, [], list(images))
                template = ChatTemplate(self.tokenizer, image_token, self.variables)
                text = Fitter(template).fit(Conversation(messages), as_prompt=True).text
            except BadRow as error:
                raise UserError(f"This chat cannot be rendered: {error}. --raw skips the template.") from error
            if self.processor:
                text = self.processor.expand(answers.Sequence(text, []), image_texts).text
            prompt = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        if not prompt:
            raise UserError("The prompt is empty.")
        batch, tokens, shown = PackedBatch.from_examples([(prompt, prompt)]), [], ""
        if images and self.processor:
            batch = dataclasses.replace(batch, images=(self.processor.inputs(prompt, paths),))
        for token in self.decoder.generate(batch.to(self.device), self.stop_ids, max_new_tokens, temperature):
            tokens.append(token)
            text = self.tokenizer.decode(tokens)
            if not text.endswith("\ufffd"):  # a character may take several tokens
                yield text[len(shown) :]
                shown = text
