"""Steps of an agent's config on a card, in which a script fills every episode with turns."""

import json
import tempfile
from pathlib import Path

from memtune import Data, load_config
from memtune.hub.description import read_settings
from memtune.reporting.log import read_lines
from tests.cuda.steps import method_step
from tests.support.agents import END, TEMPLATES, call
from tests.support.tiny import make_tokenizer

_REWARD = "def varies(answer, row): return ord(answer[0])"
_SPARE_TOKENS = 36  # in each turn, for the tool's result and the template's marks


def agent_step(name, *overrides):
    """Returns what `method_step` does, and the last line of figures. The model has its own shape, and the tests' tokenizer."""
    tokenizer = make_tokenizer(TEMPLATES["keeps"])
    with tempfile.TemporaryDirectory(dir=".", prefix=".test-cuda-") as name_of_folder:
        folder = Path(name_of_folder)
        tokenizer.save_pretrained(folder)
        settings = read_settings(load_config(name).model, shape_only=True)
        (folder / "config.json").write_text(json.dumps(settings | {"eos_token_id": [1, 4], "bos_token_id": 0}))
        (folder / "reward.py").write_text(_REWARD)
        job = [f"model.source={folder}", "dataset.source=demo_stock", f"grpo.rewards=[{folder}/reward.py:varies]"]
        job += [f"output_dir={folder}/run", "validation=null", "export=false", *overrides]
        config = load_config(name, [*job, "model.random_weights=true"])
        prompt_tokens, turns = int(Data(config).training.corpus.lengths.max()), config.grpo.max_turns
        turn_tokens = (config.dataset.max_seq_len - prompt_tokens) // turns - _SPARE_TOKENS

        def script(answer):
            earlier, turn = answer, 1
            while earlier := earlier.follows:
                turn += 1
            ending = tokenizer.encode((call("stock", item="red mugs") if turn < turns else "") + END)[1:]
            letter = tokenizer.convert_tokens_to_ids("ABCDEFGHIJKLMNOP"[answer.number % 16])
            return [letter] * (min(turn_tokens, config.grpo.max_new_tokens) - len(ending)) + ending

        return method_step(name, *job, script=script), read_lines(folder / "run/metrics.jsonl")[-1]
