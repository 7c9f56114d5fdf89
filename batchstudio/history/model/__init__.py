"""Each env's model, and how a model is loaded and stored."""
