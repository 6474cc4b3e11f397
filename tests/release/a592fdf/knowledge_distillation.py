"""Learn a teacher's distribution over each next token.

It trains in full, or with LoRA when the config has a `lora` section. Under torchrun, every rank runs this whole file.
Make it yours:

    memtune cp knowledge_distillation_single_device my_recipe.py
    memtune run my_recipe.py --config smollm2_135M_distillation
"""

import os
from typing import Any

from memtune import Config, Data, Model, Run, Schedule, launch
from memtune.methods import DistillationLoss, Teacher


def main(config: Config, rows: Any = None) -> None:
    with Run(config, distributed="LOCAL_RANK" in os.environ, method="distillation") as run:
        data = Data(config, rows=rows)
        model = Model(config, data.vocabulary)
        teacher = Teacher()
        loss = DistillationLoss(config, teacher)
        engine = run.load(model, data, loss, teacher)  # loads both models
        schedule = Schedule(config, total_steps=len(data))

        for step in data:
            batches = teacher(step.batches)  # adds its final hidden states; on-policy, the student answers first
            result = engine.train_step(batches, loss, lr_factor=schedule(step.number))
            run.log(step, result, **run.validate(step))
            if run.checkpoint_due():
                run.save_checkpoint()
            if run.should_stop():
                break

        run.finish()


if __name__ == "__main__":
    launch(main)
