"""What the HTTP and S3 tests share."""

import traceback


def everything_shown(error):
    """An error's traceback, and every error chained to it, even those that Python would not print."""
    if error is None:
        return ""
    lines = [*traceback.format_exception_only(error), repr(error), repr(vars(error))]
    return "".join([*lines, everything_shown(error.__cause__), everything_shown(error.__context__)])
