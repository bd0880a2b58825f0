"""Pure functions of buffers. They know nothing of gRPC or request ids."""
