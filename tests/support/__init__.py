"""Models, tokenizers and servers that tests share."""
