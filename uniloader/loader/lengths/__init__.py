"""How many tokens and images each record gives a task: measured with no pixel decoded, and cached."""
