"""A file for each family, named after its `model_type` less any `_text`.

Each has `read(config, weights) -> Model`.
"""
