"""gRPC's standard health and reflection services. Only this module imports their packages."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvkeeper.server.api.services import SERVICES

_NAMES = [service.full_name for service in SERVICES]


class Discovery:
    def __init__(self) -> None:
        self._health = health.HealthServicer()
        for name in _NAMES:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)

    def add_health(self, server: grpc.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    def add_reflection(self, server: grpc.Server) -> None:
        names = *_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME
        reflection.enable_server_reflection(names, server)

    def announce_stop(self) -> None:
        self._health.enter_graceful_shutdown()
