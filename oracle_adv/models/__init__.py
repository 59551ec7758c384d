"""Built-in surrogates, adapters, and model files."""
