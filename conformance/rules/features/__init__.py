"""Rules on features beyond plain scoring, such as tools, images and likelihood."""
