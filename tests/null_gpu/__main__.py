"""Run Python, with these arguments, on the null GPU."""

import os
import sys

from tests.null_gpu import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
