"""Models from the Hugging Face libraries: tokenizers, images, embeddings and the torch backend."""
