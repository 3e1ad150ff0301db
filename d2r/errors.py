"""The one exception that bad input raises."""


class InputError(ValueError):
    """Input that d2r cannot use. The message is one line that names the cause."""
