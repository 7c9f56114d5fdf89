"""The work of `batchstudio publish`: copies a run to TensorBoard or to Weights & Biases."""
