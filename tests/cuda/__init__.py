"""Tests of the CUDA code. They run on a real card, or on the null GPU: see `__main__.py`."""
