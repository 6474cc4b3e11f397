"""Reading rows from files, from the hub and from Python objects."""
