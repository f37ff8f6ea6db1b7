"""The front end: it traces a Python function into a module of the `cute` dialect."""
