"""Run-time branches and loops that carry Python state as SSA values."""
