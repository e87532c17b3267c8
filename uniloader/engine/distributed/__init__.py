"""Training on many ranks: the parallel model, gradients, random state, signals and stalls."""
