"""Users' files: reading rows, writing results, and resuming a run."""
