"""Building IR: definitions, builders, run-time values and control flow."""
