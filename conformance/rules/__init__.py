"""One module a topic. The catalog finds every rule that a module here defines."""
