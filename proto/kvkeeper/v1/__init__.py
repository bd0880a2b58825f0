"""The remote contract: the .proto files, their generated code and their errors."""
