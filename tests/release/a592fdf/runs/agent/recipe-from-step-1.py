"""Learn from rewards with GRPO: sample several answers or episodes for each prompt, and favour the better ones.

It trains in full, or with LoRA when the config has a `lora` section. Under torchrun, every rank runs this whole file.
Make it yours:

    memtune cp grpo_single_device my_recipe.py
    memtune run my_recipe.py --config smollm2_135M_grpo
"""

import os
from typing import Any

from memtune import Config, Data, Model, Run, Schedule, launch
from memtune.methods import GrpoLoss, Rollouts


def main(config: Config, rows: Any = None) -> None:
    with Run(config, distributed="LOCAL_RANK" in os.environ, method="grpo") as run:
        assert config.grpo is not None
        grpo, data = config.grpo, Data(config, rows=rows)
        model = Model(config, data.vocabulary)
        loss, rollouts = GrpoLoss(config), Rollouts()
        engine = run.load(model, data, loss, rollouts)
        schedule = Schedule(config, total_steps=len(data))

        for step in data:
            episodes = rollouts.play(step)  # `generations` for each prompt, with any tools
            batches, figures = rollouts.score(step, episodes)  # the rewards become advantages within each group
            for _ in range(grpo.iterations):
                result = engine.train_step(batches, loss, lr_factor=schedule(step.number))
            run.log(step, result, **figures)
            if run.checkpoint_due():
                run.save_checkpoint()
            if run.should_stop():
                break

        run.finish()


if __name__ == "__main__":
    launch(main)
