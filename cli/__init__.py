"""The `logprobe` command: argument parsing and wiring."""
