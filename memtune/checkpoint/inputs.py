"""Digests of what a run reads besides its base model and its tokens, for a resume to compare."""

import json

from memtune.api.data import Data
from memtune.checkpoint.code import function_digest
from memtune.config import Config
from memtune.config.functions import function_name
from memtune.config.paths import namings
from memtune.config.schema import FUNCTION
from memtune.data.batching.packed_rows import PackedRows
from memtune.data.tokens.cache import TokenCache
from memtune.hub import download
from memtune.hub.identity import has_weights, identify, identify_adapter
from memtune.loading.model import ModelSpec
from memtune.methods.registry import method_of


def _other_models(config: Config, model: ModelSpec) -> dict[str, str]:
    digests = {"lora.init_from": " ".join(identify_adapter(model.adapter.folder))} if model.adapter else {}
    for key, source in method_of(config).other_models.items():
        if not config.model.random_weights:
            folder = download.fetch(source, (*download.DESCRIPTION, *download.WEIGHTS))
            if has_weights(folder):  # a reference's may have been deleted, once its log-probabilities were saved
                digests[key] = " ".join(identify(folder))
    return digests


def _functions(config: Config) -> dict[str, str]:
    references = [(naming.key, name) for naming in namings(config, FUNCTION) for name in naming.names]
    for settings in (config.optimizer, *config.param_groups):
        path = settings.get("_component_", "")
        references.append(("optimizer", path if ":" in path else ":".join(path.rsplit(".", 1))))
    digests: dict[str, str] = {}
    for key, reference in references:
        if ":" in reference and (digest := function_digest(reference, key)):
            name = f"the code of {function_name(reference)} in {key}"
            digests[name] = digests.get(name, "") + digest  # two sources' transforms may share a name
    return digests


def _caches(rows: PackedRows | None) -> list[TokenCache]:
    return [source for source in rows.corpus.sources if isinstance(source, TokenCache)] if rows else []


def _data_besides_tokens(config: Config, data: Data) -> dict[str, str]:
    digests = {}
    if data.has_images:
        digests["the content of the images"] = " ".join(cache.image_digest for cache in data.token_caches)
    has_rewards = bool(method_of(config).rewards_key)
    is_scored = has_rewards or (config.validation and config.validation.metrics)
    scored = [*_caches(data.training if has_rewards else None), *_caches(data.held_out if is_scored else None)]
    if scored:
        columns = [cache.inputs.columns_digest() for cache in dict.fromkeys(scored)]
        digests["the columns that the answers are scored against"] = " ".join(columns)
    return digests


def input_digests(config: Config, model: ModelSpec, data: Data) -> dict[str, str]:
    """Returns a digest of each input. A model's key is the setting that names it, and any other key describes the input."""
    stop_tokens = {"the model's stop tokens": json.dumps(model.stop_ids())}
    return _other_models(config, model) | _functions(config) | _data_besides_tokens(config, data) | stop_tokens
