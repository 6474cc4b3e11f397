"""Writing answers: the scheduler, the prefill, the decoding step, sampling, and the memory that they take."""
