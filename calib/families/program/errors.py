"""A program that did not give its answers."""

from calib.errors import InputError


class ProgramError(InputError):
    """`error_output` is the end of what it wrote there, which may hold the user's data."""

    def __init__(self, subject: object, cause: str, fix: str, error_output: str = "") -> None:
        super().__init__(subject, cause, fix)
        self.error_output = error_output
