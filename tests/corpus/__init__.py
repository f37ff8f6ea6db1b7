"""A corpus of traced modules, to show what a change to the compiler does to their code."""
