"""memtune's own decoder, with a file for each kind of part and none for each family."""
