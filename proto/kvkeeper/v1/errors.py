"""The contract's errors, one class per status code. Servers and clients both raise them."""

from typing import ClassVar

from grpc import StatusCode


class KvkeeperError(Exception):
    """A failure whose message names the cause."""

    code: ClassVar[StatusCode] = StatusCode.INTERNAL


class InvalidArgument(KvkeeperError, ValueError):
    code = StatusCode.INVALID_ARGUMENT


class NotFound(KvkeeperError):
    code = StatusCode.NOT_FOUND


class AlreadyExists(KvkeeperError):
    code = StatusCode.ALREADY_EXISTS


class ResourceExhausted(KvkeeperError):
    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPrecondition(KvkeeperError):
    code = StatusCode.FAILED_PRECONDITION


class Aborted(KvkeeperError):
    code = StatusCode.ABORTED


class Unavailable(KvkeeperError):
    code = StatusCode.UNAVAILABLE


class DeadlineExceeded(KvkeeperError, TimeoutError):
    code = StatusCode.DEADLINE_EXCEEDED


class Unauthenticated(KvkeeperError):
    code = StatusCode.UNAUTHENTICATED


class PermissionDenied(KvkeeperError):
    code = StatusCode.PERMISSION_DENIED


_BY_NUMBER = {kind.code.value[0]: kind for kind in KvkeeperError.__subclasses__()}


def error_for(code: int, message: str) -> KvkeeperError:
    """The error that a status code's number stands for."""
    return _BY_NUMBER.get(code, KvkeeperError)(message)
