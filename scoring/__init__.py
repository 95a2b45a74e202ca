"""Scoring texts and files from Python, with no server."""
