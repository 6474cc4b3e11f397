"""On a CPU, free heap still counts as the process's memory, and a tensor of the vocabulary's size cannot reuse it."""

from memtune import CrossEntropy, Engine, Model, PackedBatch
from memtune.engine import passes


def test_the_free_heap_is_given_back_just_before_a_streamed_embedding_is_read_for_its_backward_pass(bench, monkeypatch):
    config = bench.config("device=cpu", "offload_weights=disk", "optimizer_in_bwd=true")
    engine = Engine(Model(config), config)
    events, prefetch = [], engine.weights.prefetch

    def record(unit):
        events.append(unit)
        prefetch(unit)

    monkeypatch.setattr(engine.weights, "prefetch", record)
    monkeypatch.setattr(passes, "release_free_heap", lambda: events.append("released"))
    engine.train_step([PackedBatch.from_examples([([9, 10, 11], [9, 10, 11])])], CrossEntropy(config))
    backward = events[events.index(engine.units.head) + 1 :]
    assert backward[backward.index(engine.units.embedding) - 1] == "released"
