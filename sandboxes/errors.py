"""What can go wrong with a sandbox. A command that exits non-zero is a value, not an error."""


class SandboxError(Exception):
    pass


class RequestFailed(SandboxError):
    """The guest is alive, and could not do what was asked."""


class GuestLost(SandboxError):
    """The stream ended or broke the protocol. `Sandbox.ending` says whose fault that was."""


class BadImage(SandboxError):
    """An image cannot be built, found or run. Trying again will not help."""


class Refused(SandboxError):
    """The backend is not allowed, or not set up, to do this. Trying again will not help."""


class NoCapacity(SandboxError):
    """There was no room for a sandbox, for as long as it could wait."""
