"""Training on many ranks: the parallel model, gradients, signals and stalls."""
