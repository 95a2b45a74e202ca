"""What every request passes through: keys, limits, metrics and draining."""
