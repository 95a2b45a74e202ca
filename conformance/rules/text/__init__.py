"""Rules on tokens, text and offsets, and on how they line up."""
