"""The `cute` and `isa` MLIR dialects, their lowering, and the targets that they end in."""
