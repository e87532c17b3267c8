"""What a run writes and shows: its metrics, the log, the terminal and the history."""
