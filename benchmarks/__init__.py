"""Measurements of speed, memory and quality. Run each from the checkout, as in `python -m benchmarks.peers`."""
