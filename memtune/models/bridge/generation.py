"""A model's own `generate`, which knows its kind of cache, as a stream of tokens."""

import queue
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch


class _Streamer(queue.SimpleQueue):
    def end(self) -> None:
        self.put(None)


def stream(
    model: Any, inputs: dict[str, Any], stop_ids: Collection[int], max_new_tokens: int, temperature: float
) -> Iterator[int]:
    streamer, stops = _Streamer(), list(stop_ids)
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "eos_token_id": stops or None,
        "pad_token_id": [*stops, 0][0],
    }
    options |= {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}

    def work() -> None:
        try:
            mask = torch.ones_like(inputs["input_ids"])
            model.generate(**inputs, **options, attention_mask=mask, use_cache=True, streamer=streamer)
        except Exception as error:
            streamer.put(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    for number, item in enumerate(iter(streamer.get, None)):
        if isinstance(item, Exception):
            raise item
        if number and int(item) not in stops:  # the first item is the prompt
            yield int(item)
    worker.join()
