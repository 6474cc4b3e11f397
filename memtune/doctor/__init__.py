"""What `memtune doctor` does: it checks results against a plain loop, and measures the 8B configs."""
