"""The exceptions. Bad arguments raise ValueError, TypeError or IndexError instead."""


class Error(Exception):
    """Any failure of mpxy. Its text has the cause that the daemon gave."""


class NoDaemon(Error, ConnectionError):
    """No daemon answers at the socket, or it has gone since."""


class Refused(Error, ConnectionRefusedError):
    """Nobody listens, the user is the wrong one, or the peer will not take this message."""


class Closed(Error, EOFError):
    """This side or the peer has closed the connection, in order."""


class ConnectionLost(Error, ConnectionError):
    """The peer cannot be reached, has died, or has failed a request."""


class Timeout(Error, TimeoutError):
    """A wait ran out of time."""


class TooLarge(Error):
    """A message exceeds `max_bytes`, and was dropped."""


class ProtocolError(Error):
    """The peer sent something that mpxy never does."""


class Forked(Error):
    """The object belongs to the parent of this forked process."""


class Withdrawn(Error):
    """A message was taken back by its sender. `recv` goes on to the next, so nobody sees this."""
