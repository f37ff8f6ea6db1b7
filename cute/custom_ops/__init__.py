"""What `cute.pytorch` and `cute.jax` share: a function's inputs and results, as an operator's."""
