"""The conformance suite: judges any server over HTTP, and shares no code with ours."""
