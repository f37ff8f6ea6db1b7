"""Checks, in host code, that no position in a tensor overflows `Int32` arithmetic."""
