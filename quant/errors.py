"""Errors that a user can act on. Each message is one line: the cause, then the remedy."""


class QuantError(Exception):
    """Base of the errors that are shown to users without a traceback."""


class ModelError(QuantError):
    """A model cannot be found or read, or uses something that is not supported."""


class BackendError(QuantError):
    """A back end cannot be built here, or gave a wrong answer."""


class InputError(QuantError):
    """A picture, text or tensor that the model cannot take."""


class UnwarmedShapeError(QuantError):
    """A shape was not warmed, and the settings forbid compiling it now."""


class RuntimeLostError(QuantError):
    """A loaded model's device or weights are lost. Only a new process can serve it again."""
