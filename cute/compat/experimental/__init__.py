"""`cutlass.experimental`: instructions one at a time, on raw pointers and descriptors."""
