"""From text to ids and back: prompts, offsets and stop strings."""
