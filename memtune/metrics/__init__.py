"""What a run reports: the progress bar, metrics.jsonl, other loggers, and the HTML report."""
