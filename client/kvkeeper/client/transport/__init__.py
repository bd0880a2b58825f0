"""How a client reaches a server, over gRPC and over the local socket."""
