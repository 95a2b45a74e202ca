"""Small requests at start-up, which find out what an upstream can be trusted with."""
