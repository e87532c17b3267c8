"""What a run writes and shows: scalars, the log, the terminal and the history."""
