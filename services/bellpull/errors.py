class SetupError(Exception):
    """A service cannot start. The message names the cause and the fix, in one line."""
