"""A run's results, for a terminal or a file."""
