"""Host functions for other processes: their entry points, and their description as data."""
