"""Choosing a label for each row."""
