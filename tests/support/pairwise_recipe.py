"""Preference training, written as a user's copy of the recipe would be: with memtune's public names alone."""

import dataclasses
import os

import torch.nn.functional as F

from memtune import Data, Loss, Model, Run, Sample, Schedule, launch, token_logprobs


def to_sample(row):
    answers = [{"question": row["prompt"], "answer": row[key]} for key in ("chosen", "rejected")]
    return Sample(answers, {"margin": row["margin"]})


def sequence_logprobs(hidden, head, batch):
    return batch.sum_by_sequence(token_logprobs(hidden, head, batch))


class Pairwise(Loss):
    def __init__(self, beta):
        self.beta = beta

    def denominator(self, batch):
        return batch.samples

    def __call__(self, hidden, head, batch):
        gains = sequence_logprobs(hidden, head, batch) - batch.sequence_columns["reference"]
        chosen, rejected = gains.view(-1, 2).unbind(1)
        advantages = self.beta * (chosen - rejected)
        losses = -F.logsigmoid(advantages - batch.sequence_columns["margin"][::2])
        return losses.sum(), {"advantage": advantages.sum()}


def with_references(engine, step):
    references = engine.forward(step.batches, sequence_logprobs, adapters=False)
    batches = [
        batch.with_columns({"reference": values}) for batch, values in zip(step.batches, references, strict=True)
    ]
    return dataclasses.replace(step, batches=batches)


def main(config):
    with Run(config, distributed="LOCAL_RANK" in os.environ) as run:
        data, loss = Data(config, to_sample=to_sample), Pairwise(config.recipe["beta"])
        engine = run.load(Model(config, data.vocabulary), data, loss)
        schedule = Schedule(config, total_steps=len(data))
        steps = (with_references(engine, step) for step in data)
        if not config.lora:  # the base model is about to be trained, so it is asked now
            steps = list(steps)

        for step in steps:
            run.log(step, engine.train_step(step.batches, loss, lr_factor=schedule(step.number)))
            if run.checkpoint_due():
                run.save_checkpoint()
            if run.should_stop():
                break

        run.finish()


if __name__ == "__main__":
    launch(main)
