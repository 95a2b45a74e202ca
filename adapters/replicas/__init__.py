"""Several copies of one backend, on Ray."""
