"""The two ways in which a load test goes wrong."""


class LoadTestError(Exception):
    """The test cannot be run. The message is one line: the cause, then the remedy."""


class RequestFailed(Exception):
    """One request failed, which is counted and stops nothing.

    `code` is a gRPC status name, or `HTTP 429` and the like.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
