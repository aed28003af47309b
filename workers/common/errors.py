"""The library's exceptions. The type says whose fault it was; nothing reads the text."""


class CoordinatorError(Exception):
    """The base of every error that this library defines."""


class ClosureCancelled(CoordinatorError):
    """The closure was cancelled. It is not running and will not be run again."""


class ClosureTimeout(CoordinatorError):
    """The closure ran for longer than its `timeout` and was stopped."""


class WorkerCrashed(CoordinatorError):
    """The closure lost its worker more often than `retries` allows."""


class WorkerStartError(CoordinatorError):
    """Workers could not be started, or kept dying before they were ready."""


class ServerLost(CoordinatorError):
    """A server died or stopped answering, and its objects went with it."""


class MissingDevice(CoordinatorError):
    """A server lacks the device on which a model was to be hosted."""


class EndOfData(CoordinatorError):
    """The dataset has no record left for the closure in this epoch."""


class SerializationError(CoordinatorError):
    """A value could not be pickled, or could not be unpickled on the other side."""


class RemoteError(CoordinatorError):
    """Stands in for an exception that cannot be rebuilt in this process."""


class CheckpointError(CoordinatorError):
    """A checkpoint could not be saved or restored. The last good one is untouched."""


class CoordinatorClosed(CoordinatorError):
    """The coordinator is closed, or belongs to the process that this one was forked from."""


class Interrupted(BaseException):
    """Raised inside a cancelled closure. `except Exception` does not swallow it."""
