"""The densities: mathematics for one tensor, with no knowledge of models or optimizers."""
