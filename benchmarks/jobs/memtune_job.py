"""memtune's engine under the peers' recorder, so that all trainers are counted alike on the null GPU."""

from memtune import CrossEntropy, Data, Engine, load_config  # isort: skip (it sets the allocator up before torch loads)

from benchmarks.jobs.recorder import JOB, Recorder
from memtune.doctor.speed import ThrowawayModel


def main() -> None:
    config = load_config(JOB["config"], JOB["overrides"])
    engine, loss, recorder = Engine(ThrowawayModel(config), config), CrossEntropy(config), Recorder()
    for step in Data(config):
        engine.train_step(step.batches, loss)
        recorder.end_step()


if __name__ == "__main__":
    main()
