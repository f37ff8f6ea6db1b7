"""Finding, saving and merging the Python state that traced code can change."""
