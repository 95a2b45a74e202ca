"""What clients send and what they are answered, as pydantic models."""
