"""Fine-tune on one GPU or CPU: in full, or with LoRA when the config has a `lora` section.

Make it yours:

    memtune cp full_finetune_single_device my_recipe.py
    memtune run my_recipe.py --config smollm2_135M_full
"""

from typing import Any

from memtune import Config, CrossEntropy, Data, Model, Run, Schedule, launch


def main(config: Config, rows: Any = None) -> None:
    with Run(config) as run:
        data = Data(config, rows=rows)  # every row is read and checked before any weight is
        model = Model(config, data.vocabulary)
        # Any function of (hidden states, head, batch) that returns a sum over the batch's trained tokens will do.
        loss = CrossEntropy(config)
        engine = run.load(model, data, loss)  # applies the config's savers, and resumes an unfinished run
        schedule = Schedule(config, total_steps=len(data))

        for step in data:
            result = engine.train_step(step.batches, loss, lr_factor=schedule(step.number))
            val_loss = engine.evaluate(data.validation(), loss) if run.validation_due(step) else None
            run.log(step, result, val_loss=val_loss)
            if run.checkpoint_due():
                run.save_checkpoint()
            if run.should_stop():
                break

        run.finish()


if __name__ == "__main__":
    launch(main)
