"""The gRPC services. A method takes a request and returns its response, or raises."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from kvkeeper.config.limits import MAX_NAME_BYTES
from kvkeeper.config.version import VERSION
from kvkeeper.server.api.streams import serve_scheduler
from kvkeeper.server.observability.logs import progress
from kvkeeper.server.peers import QueuePeer, hang_up
from kvkeeper.server.registry import Registry
from kvkeeper.server.store.index import oldest_first
from kvkeeper.v1 import cache_pb2, step_pb2
from kvkeeper.v1.errors import Aborted, InvalidArgument, KvkeeperError, error_for

SERVICES = (
    *cache_pb2.DESCRIPTOR.services_by_name.values(),
    *step_pb2.DESCRIPTOR.services_by_name.values(),
)
_ENTRIES_PER_MESSAGE = 1 << 15  # Well within the 4 MiB that clients take by default.


class Services:
    def __init__(self, registry: Registry, socket: cache_pb2.LocalSocket) -> None:
        self._registry, self._socket = registry, socket

    def CreateCache(self, request: cache_pb2.CreateCacheRequest) -> cache_pb2.CreateCacheResponse:
        with progress(f"creating cache {request.name[:MAX_NAME_BYTES]!r}"):
            cache, created = self._registry.create(request.name, request.config)
        return cache_pb2.CreateCacheResponse(
            header=cache.header, cache=cache.describe(), created=created
        )

    def GetCache(self, request: cache_pb2.GetCacheRequest) -> cache_pb2.GetCacheResponse:
        cache = self._registry.get(request.name)
        return cache_pb2.GetCacheResponse(header=cache.header, cache=cache.describe())

    def ListCaches(self, _: cache_pb2.ListCachesRequest) -> cache_pb2.ListCachesResponse:
        return cache_pb2.ListCachesResponse(
            caches=[cache.describe() for cache in self._registry.caches()],
            device=self._registry.device.name,
            free_bytes=self._registry.free_bytes(),
            version=VERSION,
        )

    def DeleteCache(self, request: cache_pb2.DeleteCacheRequest) -> cache_pb2.DeleteCacheResponse:
        return cache_pb2.DeleteCacheResponse(header=self._registry.delete(request.name).header)

    def AttachWorker(
        self, request: cache_pb2.AttachWorkerRequest
    ) -> cache_pb2.AttachWorkerResponse:
        cache = self._registry.get(request.cache)
        cache.check_fingerprint(request.model_fingerprint)
        ticket = self._registry.issue_ticket(cache)
        return cache_pb2.AttachWorkerResponse(
            header=cache.header, config=cache.config, socket=self._socket, ticket=ticket
        )

    def ListRequests(
        self, request: cache_pb2.ListRequestsRequest
    ) -> cache_pb2.ListRequestsResponse:
        cache = self._registry.get(request.cache)
        return cache_pb2.ListRequestsResponse(header=cache.header, requests=cache.live_requests())

    def ReadIndex(
        self, request: cache_pb2.ReadIndexRequest
    ) -> Iterator[cache_pb2.ReadIndexResponse]:
        cache = self._registry.get(request.cache)
        header, entries = cache.index_entries()
        entries = oldest_first(entries)
        for start in range(0, max(len(entries), 1), _ENTRIES_PER_MESSAGE):
            part = entries[start : start + _ENTRIES_PER_MESSAGE]
            columns = cache_pb2.IndexEntries(
                groups=part["group"].tolist(),
                blocks=part["block"].tolist(),
                num_tokens=part["tokens"].tolist(),
                hashes=part["hash"].tobytes(),
            )
            yield cache_pb2.ReadIndexResponse(header=header, entries=columns)

    def DropIndex(self, request: cache_pb2.DropIndexRequest) -> cache_pb2.DropIndexResponse:
        cache = self._registry.get(request.cache)
        cache.drop_index()
        return cache_pb2.DropIndexResponse(header=cache.header)

    def OpenSession(self, request: step_pb2.OpenSessionRequest) -> step_pb2.OpenSessionResponse:
        cache = self._registry.get(request.cache)
        cache.check_fingerprint(request.model_fingerprint)
        response = cache.open_session()
        response.cache.CopyFrom(cache.describe())
        response.socket.CopyFrom(self._socket)
        return response

    def EndEpoch(self, request: step_pb2.EndEpochRequest) -> step_pb2.EndEpochResponse:
        cache = self._registry.get(request.cache)
        ended = cache.end_epoch(request.session, request.epoch, request.reason)
        return step_pb2.EndEpochResponse(header=cache.header, ended=ended)

    def RunStep(self, request: step_pb2.RunStepRequest) -> step_pb2.RunStepResponse:
        cache, peer = self._registry.get(request.cache), QueuePeer()
        streamed = step_pb2.StreamStepsRequest(step=request.step)
        cache.submit_without_session(streamed.SerializeToString(), peer)
        response = step_pb2.StreamStepsResponse.FromString(next(iter(peer)))
        peer.close()
        match response.WhichOneof("response"):
            case "done":
                return step_pb2.RunStepResponse(header=response.header, done=response.done)
            case "waiting":
                return step_pb2.RunStepResponse(header=response.header, waiting=response.waiting)
            case "epoch_ended":
                raise Aborted(response.epoch_ended.reason)
        refusal = response.refused if response.HasField("refused") else response.closed
        raise error_for(refusal.code, refusal.message)

    def StreamSteps(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        """Works on encoded messages. A thread of its own reads, so that answers never wait."""
        peer = QueuePeer()
        context.add_callback(peer.close)
        try:
            threading.Thread(target=self._read_steps, args=(requests, peer), daemon=True).start()
        except RuntimeError as error:  # A client tries this status again.
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the server is short of threads: {error}")
        return iter(peer)

    def _read_steps(self, requests: Iterator[bytes], peer: QueuePeer) -> None:
        try:
            first = step_pb2.StreamStepsRequest.FromString(next(requests, b""))
            if not first.HasField("join"):
                raise DecodeError
            serve_scheduler(self._registry, first.join, requests, peer)
            # A client that has finished sending still gets its answers.
            with contextlib.suppress(KvkeeperError):
                self._registry.get(first.join.cache).wait_for_answers(peer)
        except DecodeError:
            hang_up(peer, InvalidArgument("join: the first request must have one"))
        except grpc.RpcError:
            pass
        finally:
            peer.close()

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [
            grpc.method_handlers_generic_handler(
                service.full_name,
                {
                    method.name: self._handler(method)
                    for method in service.methods
                    if hasattr(self, method.name)
                },
            )
            for service in SERVICES
        ]

    def _handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
        function: Callable[..., Any] = getattr(self, method.name)
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(function)
        request_type = GetMessageClass(method.input_type)

        def unary(request: bytes, context: grpc.ServicerContext) -> Any:
            with _status_of_errors(context):
                return function(request_type.FromString(request)).SerializeToString()

        def stream(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
            with _status_of_errors(context):
                for response in function(request_type.FromString(request)):
                    yield response.SerializeToString()

        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)


@contextlib.contextmanager
def _status_of_errors(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except MemoryError:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the server is out of memory")
    except KvkeeperError as error:
        # Clients refuse a status of over 8 KiB, in which a character may take 12 bytes.
        context.abort(error.code, str(error)[:600])
