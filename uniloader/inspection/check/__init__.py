"""`uniloader check`: a dry run of a config, and a search of its data for faults and leaks."""
