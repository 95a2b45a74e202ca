"""From a request to jobs, and from their events to JSON or a stream."""
