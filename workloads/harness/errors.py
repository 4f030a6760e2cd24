"""The one exception for mistakes that the user can fix."""


class UserError(SystemExit):
    """A cause and its remedy. Being a SystemExit, it ends the program with that message and no traceback."""
