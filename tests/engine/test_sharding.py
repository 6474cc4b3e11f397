"""Real processes over gloo."""

import dataclasses
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from memtune import load_config
from memtune.checkpoint.saved import list_checkpoints
from memtune.config.catalog import RECIPES
from memtune.metrics.log import read_metrics
from tests.support.on_ranks import EIGHT_BIT, LATE_REDUCTIONS, awkward_job
from tests.support.training import (
    SGD,
    Bench,
    assert_matches,
    distance,
    exported,
    metrics,
    plain_loop,
    recipe,
    through_nf4,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]


def on_ranks(count, check, bench):
    command = [
        *TORCHRUN,
        f"--nproc_per_node={count}",
        "-m",
        "tests.support.on_ranks",
        check,
        bench.assets,
        bench.folder,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if line.startswith("[rank"))[
        -4000:
    ]


def on_one_device(bench, number, ranks):
    """The config of a run, with the same rows in each step."""
    config = load_config(bench.folder / f"run-{number}/config.yaml")
    return dataclasses.replace(config, batch_size=config.batch_size * ranks)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.needs("bitsandbytes")
def test_drawn_mixes_on_several_ranks_match_the_plain_loop_on_the_same_global_batch(bench, count):
    on_ranks(count, "drawn_mixes", bench)
    for number in range(1, 11):
        config = on_one_device(bench, number, count)
        assert_matches(config, plain_loop(config, prepare=through_nf4 if number == 9 else None))


def test_stepping_a_unit_late_as_a_gpu_does_matches_the_plain_loop(bench):
    on_ranks(2, "late_reductions", bench)
    for number in range(1, len(LATE_REDUCTIONS) + 1):
        assert_matches(on_one_device(bench, number, 2))


@pytest.mark.parametrize("users_choice", [None, "1"])
def test_ranks_that_step_on_the_host_share_its_cores_unless_the_user_chose(bench, monkeypatch, users_choice):
    monkeypatch.delenv("OMP_NUM_THREADS")
    if users_choice:
        monkeypatch.setenv("OMP_NUM_THREADS", users_choice)
    on_ranks(2, "threads_for_a_step_on_the_host", bench)
    assert [path.read_text() for path in bench.folder.glob("threads-*")] == [users_choice or "4"] * 2


def test_collectives_do_not_grow_with_accumulation_and_ranks_hold_only_their_share(bench):
    on_ranks(2, "collectives_and_shards", bench)


@pytest.mark.needs("torchao", "bitsandbytes")
def test_8_bit_state_trains_saves_and_resumes_on_awkward_shards(bench, notices):
    on_ranks(2, "awkward_shards", bench)
    for base in (0, 7, 14):
        for number in (base + 1, base + 4):
            unbroken, resumed, left = (on_one_device(bench, number + i, 2) for i in range(3))
            torch.testing.assert_close(exported(resumed), exported(unbroken), atol=0, rtol=0)
            with torch.compiler.set_stance("force_eager"):
                recipe()(dataclasses.replace(left, max_steps=4, resume_from_checkpoint=True))
            assert distance(left, unbroken) < 0.1
        assert len(metrics(on_one_device(bench, base + 7, 2))) == 4
    assert any("quantised again" in said for said in notices)


def test_a_checkpoint_from_one_device_resumes_on_three(bench, tmp_path):
    paths, whole = ["torch.optim.AdamW", *EIGHT_BIT], Bench(bench.assets, tmp_path / "unbroken")
    with torch.compiler.set_stance("force_eager"):
        started = [bench.train(*awkward_job(bench, path), "max_steps=2", "batch_size=3") for path in paths]
        unbroken = [whole.train(*awkward_job(bench, path), "batch_size=3") for path in paths]
    on_ranks(3, "resumed_on_other_ranks", bench)
    for resumed, other, limit in zip(started, unbroken, [1e-3, 0.1, 0.1, 0.1], strict=True):
        assert len(metrics(resumed)) == 4 and distance(resumed, other) < limit


def test_sigterm_makes_all_ranks_save_the_same_step(bench):
    arguments = bench.arguments("max_steps=100000", "lora.rank=2", "dtype=bf16")
    job = subprocess.Popen(
        [sys.executable, "-m", "memtune", "run", "--nproc_per_node=2", "lora_finetune_distributed", *arguments]
    )
    while job.poll() is None and not read_metrics(bench.folder / "run-1"):
        time.sleep(0.1)
    job.terminate()
    assert job.wait(60) == 0
    assert list(list_checkpoints(bench.folder / "run-1")) == [len(read_metrics(bench.folder / "run-1"))]


@pytest.mark.parametrize("fault", ["raise ValueError('rank one gave up')", "os.kill(os.getpid(), 9)"])
def test_when_one_rank_fails_all_exit_and_the_last_checkpoint_resumes(bench, tmp_path, fault):
    source = RECIPES["full_finetune_distributed"].path.read_text()
    marker = "            result = engine.train_step"
    failing = f"            import os, time\n            if step.number == 3 and os.environ['RANK'] == '1':\n                open({str(tmp_path / 'failed')!r}, 'w').close()\n                {fault}\n"  # noqa: E501
    (tmp_path / "failing.py").write_text(source.replace(marker, failing + marker))
    arguments = bench.arguments(*SGD, "save_every_n_steps=2")
    launcher = [sys.executable, "-m", "memtune", "run", "--nproc_per_node", "2"]
    done = subprocess.run([*launcher, tmp_path / "failing.py", *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and time.time() - (tmp_path / "failed").stat().st_mtime < 60
    assert ("rank one gave up" if "raise" in fault else "Rank 1 was killed by SIGKILL") in done.stderr
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if str(tmp_path / "failing.py") in (p.info["cmdline"] or [])
    ]
    assert list(list_checkpoints(Path(tmp_path, "run-1"))) == [2]
    # Once through the built-in name, and once as a copied recipe under plain torchrun.
    (tmp_path / "mine.py").write_text(source)
    start = (
        [*launcher, "full_finetune_distributed"]
        if "raise" in fault
        else [*TORCHRUN, "--nproc_per_node=2", tmp_path / "mine.py"]
    )
    done = subprocess.run(
        [*start, *arguments, "resume_from_checkpoint=true"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.count("4 steps.") == 1, done.stderr
    assert_matches(on_one_device(bench, 1, 2))
