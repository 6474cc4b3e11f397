"""Predicting a run's memory from its config, and searching for the settings that fit."""
