"""Talking to the server that is judged: requests, and replies read into one shape."""
