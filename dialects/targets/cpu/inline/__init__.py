"""Users' inline PTX on the CPU: each instruction becomes arithmetic, or `isa` ops."""
