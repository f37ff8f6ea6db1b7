"""The IR that passes work on: the graph of ops, types, layouts, and op definitions."""
