"""The schema, and the loading of YAML files and overrides into it. Nothing here imports torch by itself."""

from memtune.config.loading import load_config, to_yaml
from memtune.config.schema import Config

__all__ = ["Config", "load_config", "to_yaml"]
