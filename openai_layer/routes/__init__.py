"""The HTTP routes: a thin file for each API."""
