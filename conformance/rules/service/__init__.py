"""Rules on the server as a service: discovery, errors, usage and load."""
