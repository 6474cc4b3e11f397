"""What surrounds the loop: setting a run up, its folder, when to stop and save, and what it reports."""
