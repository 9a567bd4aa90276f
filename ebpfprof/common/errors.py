"""Errors that a user can act on. The command line prints them without a traceback."""


class UserError(Exception):
    """A user's mistake or an unfit host: what went wrong, and what to do about it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"
