"""Other trainers, on a job that `benchmarks.peers` describes. These run in environments that lack memtune."""
