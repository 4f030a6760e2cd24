"""Mistakes that the user can fix, and the one exception for them."""

TRACE = 0.01  # of the data


class UserError(SystemExit):
    """A cause and its remedy. Being a SystemExit, it ends the program with that message and no traceback."""


def check_left_out(left_out: int, total: int, what: str, remedy: str) -> None:
    """A run that leaves out more than a trace of its data would not learn what the user meant it to."""
    if left_out > TRACE * total:
        raise UserError(f"{left_out:,} of {total:,} {what}, and at most {TRACE:.0%} may be left out. {remedy}")
