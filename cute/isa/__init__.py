"""Instructions and architectures as data. The tracer, the lowering and the targets all read it."""
