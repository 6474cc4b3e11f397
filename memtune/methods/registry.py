"""The built-in methods, and which of them a config is for. A method is known by its section."""

from memtune.config.fields import type_of
from memtune.config.schema import Config
from memtune.errors import UserError
from memtune.methods.base import Method
from memtune.methods.classification.method import Classification
from memtune.methods.distillation.method import Distillation
from memtune.methods.grpo.method import Grpo
from memtune.methods.preference.method import Preference
from memtune.methods.supervised import Supervised

METHODS: tuple[type[Method], ...] = (Supervised, Preference, Distillation, Classification, Grpo)
SECTIONS = {method.section: method for method in METHODS if method.section}
# What the methods of earlier releases did before there was such a key, where that is not the key's default.
UNRECORDED_SETTINGS = {"grpo.mask_cut_off": None}


def method_of(config: Config) -> Method:
    sections = [section for section in SECTIONS if getattr(config, section)]
    if len(sections) > 1:
        raise UserError(f"The config has sections for {' and '.join(sections)}. Keep one, as with {sections[0]}=null.")
    return SECTIONS[sections[0]](config) if sections else Supervised(config)


def settle_method(config: Config, section: str | None) -> None:
    """Refuse any section but the one that a recipe reads. If that is absent, give the config its defaults."""
    if section is not None and section not in SECTIONS:
        raise UserError(f"There is no method '{section}'. Use one of: {', '.join(SECTIONS)}.")
    method = method_of(config)
    if method.section not in (None, section):
        recipe = next(iter(method.recipes))
        raise UserError(
            f"The config has a {method.section} section, which this recipe would ignore. Run {recipe}_single_device "
            f"or {recipe}_distributed, or add {method.section}=null."
        )
    if section and not method.section:
        setattr(config, section, type_of(section)())
        method_of(config).check()
