"""The gRPC services. A method takes a request and returns its response, or raises."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from kvkeeper.config.limits import MAX_NAME_BYTES
from kvkeeper.config.version import VERSION
from kvkeeper.server.api.streams import serve_scheduler
from kvkeeper.server.auth.tickets import Tickets
from kvkeeper.server.observability.logs import progress
from kvkeeper.server.peers import QueuePeer, hang_up
from kvkeeper.server.registry import Registry
from kvkeeper.v1 import cache_pb2, step_pb2
from kvkeeper.v1.codec.entries import blocks_to_message, hashes_from
from kvkeeper.v1.errors import Aborted, InvalidArgument, KvkeeperError, error_for

SERVICES = (
    *cache_pb2.DESCRIPTOR.services_by_name.values(),
    *step_pb2.DESCRIPTOR.services_by_name.values(),
)
_BLOCKS_PER_MESSAGE = 1 << 18  # Well within the 4 MiB that clients take by default.


class Services:
    def __init__(self, registry: Registry, tickets: Tickets, socket: cache_pb2.LocalSocket) -> None:
        self._registry, self._tickets, self._socket = registry, tickets, socket

    def CreateCache(self, request: cache_pb2.CreateCacheRequest) -> cache_pb2.CreateCacheResponse:
        with progress(f"creating cache {request.name[:MAX_NAME_BYTES]!r}"):
            cache, created = self._registry.create(request.name, request.config)
        return cache_pb2.CreateCacheResponse(
            header=cache.header, cache=cache.describe(), created=created
        )

    def ConfigureCache(
        self, request: cache_pb2.ConfigureCacheRequest
    ) -> cache_pb2.ConfigureCacheResponse:
        with progress(f"configuring cache {request.name[:MAX_NAME_BYTES]!r}"):
            cache, created = self._registry.create(
                request.name, request.config, replaces_session=True
            )
        return cache_pb2.ConfigureCacheResponse(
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
        session = cache.session
        ticket = self._tickets.issue(session)
        return cache_pb2.AttachWorkerResponse(
            header=session.header, config=session.config, socket=self._socket, ticket=ticket
        )

    def ListRequests(
        self, request: cache_pb2.ListRequestsRequest
    ) -> cache_pb2.ListRequestsResponse:
        with self._registry.get(request.cache).locked() as session:
            header, requests = session.header, session.live_requests()
        return cache_pb2.ListRequestsResponse(header=header, requests=requests)

    def ReadIndex(
        self, request: cache_pb2.ReadIndexRequest
    ) -> Iterator[cache_pb2.ReadIndexResponse]:
        cache = self._registry.get(request.cache)
        header, reader = cache.index_reader(request.since_revision, request.incarnation)
        response = partial(
            cache_pb2.ReadIndexResponse,
            header=header,
            revision=reader.revision,
            only_changes=reader.only_changes,
        )
        blocks = reader.blocks()
        for start in range(0, len(blocks) if reader.only_changes else 0, _BLOCKS_PER_MESSAGE):
            part = blocks[start : start + _BLOCKS_PER_MESSAGE]
            yield response(changed_blocks=blocks_to_message(part))
        for entries in reader.pages(blocks):
            yield response(entries=entries.to_message())

    def LookupIndex(self, request: cache_pb2.LookupIndexRequest) -> cache_pb2.LookupIndexResponse:
        cache = self._registry.get(request.cache)
        header, blocks = cache.look_up(request.group, hashes_from(request.hashes))
        return cache_pb2.LookupIndexResponse(header=header, blocks=blocks_to_message(blocks))

    def DropIndex(self, request: cache_pb2.DropIndexRequest) -> cache_pb2.DropIndexResponse:
        with self._registry.get(request.cache).locked() as session:
            session.drop_index()
            return cache_pb2.DropIndexResponse(header=session.header)

    def OpenSession(self, request: step_pb2.OpenSessionRequest) -> step_pb2.OpenSessionResponse:
        cache = self._registry.get(request.cache)
        cache.check_fingerprint(request.model_fingerprint)
        response = cache.session.scheduler_calls.open()
        response.cache.CopyFrom(cache.describe())
        response.socket.CopyFrom(self._socket)
        return response

    def EndEpoch(self, request: step_pb2.EndEpochRequest) -> step_pb2.EndEpochResponse:
        calls = self._registry.get(request.cache).session.scheduler_calls
        return calls.end_epoch(request.session, request.epoch, request.reason)

    def RunStep(self, request: step_pb2.RunStepRequest) -> step_pb2.RunStepResponse:
        cache, peer = self._registry.get(request.cache), QueuePeer()
        streamed = step_pb2.StreamStepsRequest(step=request.step)
        cache.session.scheduler_calls.submit_alone(streamed.SerializeToString(), peer)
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
        except DecodeError:
            hang_up(peer, InvalidArgument("join: the first request must have one"))
        except grpc.RpcError:
            peer.close()
        except BaseException:
            peer.close()
            raise

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [
            grpc.method_handlers_generic_handler(
                service.full_name,
                {method.name: self._handler(method) for method in service.methods},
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
