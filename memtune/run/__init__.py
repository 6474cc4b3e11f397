"""What surrounds the loop: the run's folder, checks before it starts, signals, logging, saving and export."""
