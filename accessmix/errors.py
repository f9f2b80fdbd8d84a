"""The library's exceptions, and the wording they share."""

from __future__ import annotations

import contextlib
import difflib
import numbers
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

from torch.compiler import is_dynamo_compiling

_PACKAGE = os.path.dirname(__file__) + os.sep


class AccessError(RuntimeError):
    """The error for what can't be done rightly. It names the site, the cause and the fix."""


class MissingSiteError(AccessError, KeyError):
    """The error for a site that was not recorded. A `KeyError` too, as `Mapping` requires."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the whole message in quotes.


class NonFiniteError(AccessError):
    """The error of a monitor with `raise_on_nonfinite=True` that met a NaN or an infinity."""


@contextlib.contextmanager
def errors_start_with(where: str) -> Iterator[None]:
    """Say where, in the user's terms, any `AccessError` from inside arose."""
    try:
        yield
    except AccessError as error:
        error.args = (f"{where}: {error}",)
        raise


def reworded(error: BaseException, message: str) -> AccessError:
    """An error to raise `from None` in the place of `error`. It has that one's traceback."""
    return AccessError(message).with_traceback(error.__traceback__)


def warn(message: str) -> None:
    """Warn at the line of the user's code that led here."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def nearest(name: str, known: Iterable[str], most: int = 3) -> str:
    """A sentence that offers the known names closest to `name`; empty if none is known."""
    if is_dynamo_compiling():
        return ""
    close = difflib.get_close_matches(name[:200], list(known), n=most, cutoff=0.0)
    return f" Nearest: {', '.join(map(repr, close))}." if close else ""


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` differs from by no more than a slip of the hand."""
    if is_dynamo_compiling():
        return None
    alike = [each for each in known if abs(len(each) - len(name)) <= 1]
    return next(iter(difflib.get_close_matches(name[:200], alike, n=1, cutoff=0.75)), None)


def add_note(error: BaseException, note: str) -> None:
    """Say where an error of the user's own code arose. Python 3.10 and traced code can't."""
    if not is_dynamo_compiling() and hasattr(error, "add_note"):
        error.add_note(note)


def listed(names: Iterable[str], most: int = 5) -> str:
    """The first few of `names`, in quotes, for a message."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def check_keys(given: Iterable[object], valid: Iterable[str], where: str) -> None:
    """Refuse the first key of a config node that isn't valid."""
    valid = list(valid)
    for key in given:
        if key not in valid:
            raise AccessError(
                f"Unknown key {key!r} in {where}.{nearest(str(key), valid, most=1)} "
                f"Valid keys: {', '.join(valid) or 'none'}."
            )


def check_flag(value: object, where: str) -> bool:
    """`value`, if it is a real boolean: the text "false" would count as true."""
    if not isinstance(value, bool):
        raise AccessError(f"{where} must be true or false, not {value!r}.")
    return value


def check_count(value: object, where: str, least: int = 0) -> int:
    """`value`, if it is a whole number of at least `least`."""
    # YAML reads 1e3 as a float, and a value from the environment is text.
    if (isinstance(value, float) and value.is_integer()) or (
        isinstance(value, str) and value.isdecimal()
    ):
        value = int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        value = int(value)  # It may be NumPy's.
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise AccessError(f"{where} must be a whole number, {least} or more, not {value!r}.")
    return value


def check_number(value: object, where: str) -> float:
    """`value` as a finite float. Text counts, as PyYAML reads 1e-3 as text."""
    if isinstance(value, (int, float, str, numbers.Real)) and not isinstance(value, bool):
        try:
            if abs(float(value)) < float("inf"):
                return float(value)
        except ValueError:
            pass
    raise AccessError(f"{where} must be a finite number, not {value!r}.")
