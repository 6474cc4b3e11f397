"""Learning-rate schedules, with the values of the schedules in `transformers` and torchtune."""

import math

from memtune.config.schema import Config
from memtune.errors import notice


class Schedule:
    """`schedule(step)` is the factor on every group's rate at a step, counted from 1. A warm-up starts from 0."""

    def __init__(self, config: Config, total_steps: int) -> None:
        self.settings, self.total_steps = config.lr_scheduler, total_steps
        if self.settings and self.settings.warmup_steps >= total_steps:
            notice(
                f"The run has {total_steps} steps and lr_scheduler.warmup_steps is {self.settings.warmup_steps}, "
                "so the rate never reaches its full value."
            )

    def __call__(self, step: int) -> float:
        if self.settings is None:
            return 1.0
        done, warmup = step - 1, self.settings.warmup_steps
        if done < warmup:
            return done / warmup
        progress = min(1.0, (done - warmup) / max(1, self.total_steps - warmup))
        shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": 0.5 * (1 + math.cos(math.pi * progress))}
        return shapes[self.settings.name]
