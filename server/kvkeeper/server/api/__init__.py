"""The gRPC services and the local socket: how calls and streams reach a cache."""
