"""What can go wrong. All of these are also in `burst` itself."""


class BurstError(Exception):
    """Something was refused or failed; the message names the cause."""


class InvalidArgument(BurstError, ValueError):
    """A name, type, shape or model is wrong."""


class DeadlineMissed(BurstError, TimeoutError):
    """The call was not answered in time. The next can be made at once."""


class ServerUnavailable(BurstError, ConnectionError):
    """The server went away during the call, or cannot be reached. The next call tries again."""


class StateLost(BurstError):
    """The model's state is unknown, and calls fail until `reset()`."""
