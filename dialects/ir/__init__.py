"""Building IR: definitions, the builder, types and run-time values."""
