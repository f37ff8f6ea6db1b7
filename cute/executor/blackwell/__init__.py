"""Models of Blackwell's instructions. They follow the PTX ISA, and have never met a card."""
