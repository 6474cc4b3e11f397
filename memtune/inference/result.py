"""`memtune.Result`: what `generate`, `eval` and `export` do, from Python."""

import contextlib
import gc
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from memtune.config.draft import Overrides, as_texts
from memtune.data.rows.row import BadRow, Row
from memtune.data.tokens.prompts import Prompt, answer_limit
from memtune.engine.engine import Engine
from memtune.errors import UserError, forget_notices, sentence
from memtune.generation.sampling import Sampling
from memtune.inference import exporting
from memtune.inference.answering import check_lengths
from memtune.inference.chat import Chat
from memtune.inference.eval_request import Request
from memtune.inference.evaluating import Evaluation
from memtune.inference.opening import open_result
from memtune.reporting.log import read_metrics
from memtune.runtime.device import claim_device
from memtune.runtime.memory import release_cached


class Result:
    """A run, a checkpoint, an adapter, a model folder or a hub id, to ask, score and export.

    Its weights are loaded when they are first needed, and stay until `close`, or the end of a `with` block.
    `base` is where its base model is now, if that has moved.
    """

    def __init__(
        self, source: str | Path, *, device: str = "auto", base: str | None = None, trust_remote_code: bool = False
    ) -> None:
        folder = Path(source).expanduser()  # the program may change its working folder later
        self._source = str(folder.absolute()) if folder.exists() else os.fspath(source)
        self._device, self._base, self._trusts = device, base, trust_remote_code
        self._opened = open_result(self._source, trust_remote_code, base, may_load_start=True)
        self._exits = contextlib.ExitStack()
        self._chats: dict[str | None, Chat] = {}
        self._engine: Engine | None = None

    def __enter__(self) -> "Result":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unload(self) -> None:
        self._exits.close()
        was_loaded, self._engine = self._engine is not None, None
        self._chats.clear()  # they hold the model too
        if was_loaded:
            gc.collect()
            release_cached(claim_device(self._device))

    def close(self) -> None:
        """Free the weights."""
        self._unload()
        self._opened.close()

    def _chat(self, system: str | None = None) -> Chat:
        if system not in self._chats:
            self._chats[system] = Chat(self._opened, self._device, system)
        return self._chats[system]

    def _loaded(self, with_images: bool) -> Engine:
        if self._engine and with_images and not self._engine.model.sees_images:
            self._unload()
        if self._engine is None:
            self._engine = self._exits.enter_context(self._chat().open(with_images, [], shares_prefixes=True))
        return self._engine

    def _prompt(self, chat: Chat, asked: Any, where: str) -> Prompt:
        if isinstance(asked, str):
            return chat.prompt([], asked)
        try:
            row = chat.editor.edited({"messages": asked} if isinstance(asked, list) else asked)
            columns = dict(asked) if isinstance(asked, Mapping) else {}  # for an environment's `reset`
            return chat.prompter.prompt(Row(where, row, Path()), columns, needs_answer=False)
        except BadRow as error:
            raise UserError(sentence(f"Cannot ask {where}: {error}")) from error

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        system: str | None = None,
    ) -> Any:
        """Returns a text for each prompt, which is a question, a list of turns, or a row as training reads it.

        One question that is not in a list gives one text. The options are those of `memtune generate`.
        """
        forget_notices()
        is_one = isinstance(prompts, str | Mapping)
        chat, given = self._chat(system), [prompts] if is_one else list(prompts)
        if any(isinstance(asked, Mapping) and "role" in asked for asked in given):
            raise UserError("Each prompt here is one turn. Put a conversation's turns in a list of their own: [[...]].")
        asked = [self._prompt(chat, prompt, f"prompt {number}") for number, prompt in enumerate(given, 1)]
        limit = answer_limit(asked) if max_new_tokens is None else max_new_tokens
        sampling = Sampling(limit, temperature, top_p, top_k, secrets.randbits(32) if seed is None else seed)
        if not asked:
            return []
        engine = self._loaded(any(prompt.images for prompt in asked))
        check_lengths(engine.model, asked)
        answers = list(map(str, chat.answer_all(engine, asked, sampling, "max_new_tokens")))
        return answers[0] if is_one else answers

    def evaluate(
        self,
        rows: Any = None,
        metrics: Sequence[str] = (),
        *,
        overrides: Overrides = (),
        against_base: bool = False,
        max_new_tokens: int | None = None,
        export: str | Path | None = None,
    ) -> dict[str, Any]:
        """Returns what `memtune eval --json` prints. `rows` are rows or a source, and by default those that the run held out."""
        forget_notices()
        settings, names = list(as_texts(overrides)), [metrics] if isinstance(metrics, str) else list(metrics)
        if not all(isinstance(name, str) for name in names):
            raise UserError("metrics are names, such as 'exact_match' or 'my_file.py:function'.")
        if isinstance(rows, str | Path):
            settings, rows = [f"dataset.source={rows}", *settings], None
        rows = list(rows) if isinstance(rows, Iterator) else rows  # they may be read twice
        settings.append(f"device={self._device}")
        request = Request(
            self._source, None, settings, self._trusts, self._base, names, None, against_base, max_new_tokens, rows
        )
        request.export = Path(export) if export else None
        loads_another = against_base or bool(export)
        if loads_another:  # there may be no room for both models
            self._unload()
        return Evaluation(request, None if loads_another else self._loaded).run()

    def export(self, to: str | Path, *, quantize: str | None = None, dtype: str | None = None) -> Path:
        """Write a Hugging Face folder, or a file that ends in `.gguf`, with any adapter merged in. Returns its path."""
        quantize = quantize and quantize.lower()
        exporting.check_target(Path(to), dtype, quantize)
        exporting.export(self._opened, Path(to), dtype, quantize)
        return Path(to).expanduser()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of the run's metrics.jsonl. There are none if it is not a run's result."""
        return read_metrics(self._opened.run_folder) if self._opened.run_folder else []

    def _repr_html_(self) -> str | None:
        """Jupyter shows the run's report."""
        from memtune.reporting.report import render_inline

        return render_inline(self._opened.run_folder) if self._opened.run_folder else None
