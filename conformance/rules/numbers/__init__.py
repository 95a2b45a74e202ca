"""Rules on the values that a server reports."""
