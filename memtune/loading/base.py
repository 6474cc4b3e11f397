"""The base model as it is stored: where its files are, what identifies them, and how they name its tensors."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memtune.config.schema import ModelConfig
from memtune.hub import download
from memtune.hub.identity import Identity, identify
from memtune.loading.files import ModelFiles, score_mapping
from memtune.models.stages import FileMapping, StagedModel


class Base:
    """`stored` is the model as its files have it. No weights are fetched until they are asked for.

    A model with random weights has no folder, no files and no identity.
    """

    def __init__(self, config: ModelConfig, stored: StagedModel, quantization: dict[str, Any]) -> None:
        self._config, self._stored, self._quantization = config, stored, quantization

    @property
    def folder(self) -> Path | None:
        """Where the model's description is."""
        if self._config.random_weights:
            return None
        return download.fetch_model(self._config)

    @functools.cached_property
    def files(self) -> ModelFiles | None:
        if self._config.random_weights:
            return None
        folder = download.fetch_model(self._config, (*download.DESCRIPTION, *download.WEIGHTS))
        return ModelFiles(folder, self._stored, self._quantization)

    @functools.cached_property
    def identity(self) -> Identity | None:
        return identify(self.folder, self.files.files.paths.values()) if self.folder and self.files else None

    def has_weights_of(self, recorded: Sequence[str] | None) -> bool:
        return bool(recorded and self.identity and self.identity.weights == Identity(*recorded).weights)

    def difference_from(self, recorded: Sequence[str] | None) -> str | None:
        """Words for how it differs from the model with this identity, if it does."""
        if not (recorded and self.identity):
            return None
        source, expected = self._config.source, Identity(*recorded)
        if not self.has_weights_of(recorded):
            return f"the weight files in {source} are not those of the base model that it was trained on"
        if self.identity.settings != expected.settings:
            return f"the config.json in {source} is not that of the base model that it was trained on"
        return None

    def export_mappings(self, plain: StagedModel) -> list[FileMapping]:
        """How to save the tensors of `plain`, which is the trained model without adapters: as these files do."""
        order = {name: number for number, (name, _) in enumerate(plain.named_parameters())}
        mappings: list[FileMapping] = []
        unloaded: list[FileMapping] = []
        if plain.converts_files and self.files:
            mappings = [
                mapping for name, mapping in self.files.mappings.items() if name == mapping.names[0] and name in order
            ]
            unloaded = self.files.unloaded
        if plain.has_score_head:
            mappings = [*(other for other in mappings if plain.head_weight not in other.names), score_mapping(plain)]
        mappings += plain.default_mappings(order.keys() - {name for mapping in mappings for name in mapping.names})
        return [*sorted(mappings, key=lambda mapping: order[mapping.names[0]]), *unloaded]
