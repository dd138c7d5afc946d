"""Errors that carry their status. Each protocol adapter maps `code` to its own."""


class ServeError(Exception):
    """A failure whose message is meant for the client. `code` is a gRPC status name."""

    code = "INTERNAL"


class InvalidArgument(ServeError):
    """Names the field, the value and the limit."""

    code = "INVALID_ARGUMENT"


class NotFound(ServeError):
    """Lists the models that exist."""

    code = "NOT_FOUND"


class ResourceExhausted(ServeError):
    code = "RESOURCE_EXHAUSTED"


class TooLarge(ResourceExhausted):
    """A request that even an idle server has no room for, so that no retry can succeed."""


class FailedPrecondition(ServeError):
    """A load that failed, or a shape that the settings refuse."""

    code = "FAILED_PRECONDITION"


class Unavailable(ServeError):
    """Safe to retry."""

    code = "UNAVAILABLE"


class DeadlineExceeded(ServeError):
    code = "DEADLINE_EXCEEDED"


class Unauthenticated(ServeError):
    code = "UNAUTHENTICATED"


class PermissionDenied(ServeError):
    code = "PERMISSION_DENIED"
