"""How likely each of several answers is, on any backend that can score a prompt."""
