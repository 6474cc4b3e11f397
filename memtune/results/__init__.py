"""Asking and evaluating a finished result, for the commands `generate` and `eval`."""
