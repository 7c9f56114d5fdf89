"""The rows of a batch, the stores that keep them, and `History`, which reads them."""
