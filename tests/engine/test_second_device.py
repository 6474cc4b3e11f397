import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "check",
    [
        "same_result_as_the_cpu",
        "mixes_of_savers_match_the_plain_loop",
        "every_wait_is_needed",
        "a_step_reads_back_once",
        "the_planner_agrees_with_counted_bytes",
    ],
)
def test_on_the_second_device(check, assets, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.on_card", check, assets, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
