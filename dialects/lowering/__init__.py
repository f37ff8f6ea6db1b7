"""From the `cute` dialect to scf, arith, vector, llvm and `isa` ops."""
