"""Models as data: a family says which blocks a checkpoint holds, and a runner computes them."""
