"""Asking a trained model or adapter: in a conversation, or from a file of prompts."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from memtune.agents.player import Player
from memtune.config import Config
from memtune.config.functions import UserCode
from memtune.data.chat.replies import Reply
from memtune.data.images.processors import open_processor
from memtune.data.rows.row import BadRow, Row
from memtune.data.rows.turns import Message
from memtune.data.tokens.prompts import Prompt
from memtune.data.tokens.questions import QuestionEditor
from memtune.engine.engine import Engine
from memtune.errors import UserError, counted, notice, sentence
from memtune.generation.answers import Answer, Stops, answer_text
from memtune.generation.generate import Request
from memtune.generation.sampling import Sampling
from memtune.hub.identity import identify_adapter
from memtune.inference.answer_file import AnswerFile
from memtune.inference.answering import answer_all, check_lengths, classify
from memtune.inference.engine import open_engine, with_weights_where_they_fit
from memtune.inference.opening import Result
from memtune.inference.playing import play_all
from memtune.methods.registry import method_of
from memtune.reporting.transcript import transcript
from memtune.runtime.checksums import checksum, file_checksum
from memtune.scoring.metrics import Metrics


class Chat:
    """Prompts a result as it was trained: with its system prompt unless `system` is given, and through its transform and
    its template unless `as_is`. With `raw`, a question is continued with no chat template. None: as in training."""

    def __init__(
        self,
        result: Result,
        device: str = "auto",
        system: str | None = None,
        raw: bool | None = None,
        as_is: bool = False,
    ) -> None:
        trained = result.config
        # None of training's savers applies. It answers as its export will, with no 8-bit matmuls.
        keys = "model", "lora", "dataset", "output_dir", "dtype", "seed", "quantize_aware"
        kept = {key: getattr(trained, key) for key in keys}
        if trained.model.vision is False:  # that was about the data, and a question may still have an image
            kept["model"] = dataclasses.replace(trained.model, vision=None)
        config, self.method = Config(**kept, device=device, compile=False), method_of(trained)
        if self.method.has_score_head:
            config = self.method.applied_to(method_of(config))
        self.result, self.vocabulary = dataclasses.replace(result, config=config), result.vocabulary()
        self.tokenizer = self.vocabulary.tokenizer
        if self.tokenizer is None:
            raise UserError(f"{trained.model.source} has no tokenizer, so there is nothing to ask it with.")
        self.processor = open_processor(config.model)
        if self.processor and result.is_whole_model:  # the others have the template that was trained
            self.tokenizer.chat_template = self.processor.chat_template() or self.tokenizer.chat_template
        if raw is False and not self.tokenizer.chat_template:
            raise UserError("This model has no chat template. Leave out --chat.")
        if raw is None:
            raw = result.trained_on_chat is False and not (result.end_token or system or self.method.has_score_head)
        self.raw = raw = raw or not self.tokenizer.chat_template
        if system and raw:
            raise UserError("--system needs a chat template. Put that text in the prompt instead.")
        settings = dataclasses.replace(trained.dataset, system_prompt=system or trained.dataset.system_prompt)
        prompter = self.method.result_prompter(result.trained_on_chat, bool(system), raw)
        agent, self.toolbox = self.method.agent(), None
        if agent and not (as_is or raw):
            result.refuse_untrusted(agent.code, "ask without its tools: --as-is")
            self.toolbox = self.method.toolbox(UserCode())
        prompter = prompter.offering(self.toolbox.schemas if self.toolbox else None)
        self.prompter = prompter(self.tokenizer, settings, self.processor, (), raw)
        if as_is:
            settings = dataclasses.replace(settings, transform=None, template=None)
        result.refuse_untrusted([settings.transform], "ask without it: --as-is")
        self.editor = QuestionEditor(settings, self.prompter)

    def open(
        self, with_images: bool, prompts: Sequence[Prompt], shares_prefixes: bool = False
    ) -> contextlib.AbstractContextManager[Engine]:
        if with_images and self.method.has_score_head:
            raise UserError("A classifier or a reward model reads no images. Leave out --image.")
        if with_images and not self.processor:
            raise UserError("memtune cannot show this model images. Leave out --image.")
        self.model = model = self.result.model(with_images)
        check_lengths(model, prompts)
        shares_prefixes = shares_prefixes and model.decoder.why_no_sharing() is None
        config = dataclasses.replace(self.result.config, share_prefixes=shares_prefixes)
        return open_engine(model, with_weights_where_they_fit(config, model), self.vocabulary.stop_ids(model))

    def prompt(self, earlier: list[Message], question: str, images: Sequence[str] = ()) -> Prompt:
        """`earlier` are the turns of the conversation so far."""
        try:
            row = self.editor.edited(question)
            if earlier or images or isinstance(row, str):
                asked = row if isinstance(row, str) else self.prompter.prompt(Row("", row), {}, False).question
                row = self.prompter.question_row([*earlier, {"role": "user", "content": asked}], images)
            columns = {"prompt": question, "question": question}  # all that an environment's `reset` can be told of it
            return self.prompter.prompt(Row("", row), columns if self.toolbox else {}, needs_answer=False)
        except BadRow as error:
            hint = " --raw skips the template." if "chat template" in str(error) else ""
            raise UserError(f"{sentence(f'Cannot ask this question: {error}')}{hint}") from error

    def answer_all(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        limit_setting: str,
        done: Collection[int] = (),
        keep: Callable[[int, str], None] = lambda number, text: None,
    ) -> Sequence[str]:
        """As the function of that name, but an agent plays an episode for each prompt, and its last turn is the answer."""
        if not self.toolbox:
            return answer_all(engine, self.tokenizer, prompts, sampling, limit_setting, done, keep)
        player, no_metrics = (
            Player(engine, self.tokenizer, self.processor, self.toolbox),
            Metrics([], "", limits=self.method.call_limits()),
        )
        answers, _ = play_all(player, prompts, sampling, no_metrics, done, keep)
        return answers

    def reply(
        self, engine: Engine, prompt: Prompt, sampling: Sampling, show: Callable[[str], None]
    ) -> tuple[str, bool]:
        """Returns the answer, and whether it was cut off. `show` is given it in pieces, as it is written."""
        check_lengths(self.model, [prompt])
        shown, start = "", prompt.read("")
        if engine.model.decoder.has_score_head:
            (label,) = classify(engine, [prompt])
            show(label)
            return label, False

        if self.toolbox:
            (last_turn,) = self.answer_all(engine, [prompt], sampling, "--max-new-tokens")
            assert isinstance(last_turn, Reply) and last_turn.messages is not None
            show(transcript(last_turn.messages[last_turn.prompt_turns :]))
            return last_turn, False

        def watch(answer: Answer) -> None:
            nonlocal shown
            text = start + answer_text(answer.tokens, engine.stop_ids, self.tokenizer)
            if answer.is_finished or not text.endswith("\ufffd"):  # a character may take several tokens
                show(text[len(shown) :])
                shown = text

        (tokens,) = engine.answer(Request([prompt.ids], sampling, Stops(engine.stop_ids), [prompt.images], watch))
        return shown, tokens[-1] not in engine.stop_ids

    def _weights_digest(self) -> list[Any]:
        model, checkpoint = self.result.model(), self.result.checkpoint
        return [
            model.base.identity if model.needs_base_weights else None,
            model.adapter and identify_adapter(model.adapter.folder),
            checkpoint and [file_checksum(path) for path in sorted(checkpoint.folder.glob("rank-*/*.json"))],
        ]

    def answer_file(
        self, file: Path, output: Path, prompts: list[Prompt], sampling: Sampling, seed_was_given: bool
    ) -> None:
        """Writes a line for each of the file's prompts, with its row's own columns and its `answer`."""
        settings = sampling if seed_was_given else dataclasses.replace(sampling, seed=0)
        command = [
            self._weights_digest(),
            repr(settings),
            file_checksum(file),
            [list(prompt.ids) for prompt in prompts],
        ]
        with AnswerFile(
            output, file, checksum(json.dumps(command).encode()), [prompt.row for prompt in prompts]
        ) as kept:
            if kept.answers:
                notice(
                    f"{output} has {counted(len(kept.answers), 'answer')} from this command, which goes on from there."
                )
            with self.open(any(prompt.images for prompt in prompts), prompts, shares_prefixes=True) as engine:
                self.answer_all(engine, prompts, sampling, "--max-new-tokens", set(kept.answers), kept.add)
