"""How to speak to each kind of upstream server: a file for each."""
