"""Scores recorded with plain transformers, which a server is compared with."""
