"""What trace, monitor and compare share."""

from __future__ import annotations

import importlib
import re
import sys
from types import ModuleType

from accessmix.errors import AccessError

MASK_DEPTH = 9_900
"""How far below 0 a mask lies at least: models use -inf, or a rounded -10,000 or less."""


def printable(site: str) -> str:
    """A site as a label: control characters would act on a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in site) or "(root)"


def require_version(package: str, least: str, purpose: str) -> None:
    """Refuse a release of an imported `package` that is too old for `purpose`."""
    installed = sys.modules[package].__version__
    have, want = ([int(each) for each in re.findall(r"\d+", v)[:3]] for v in (installed, least))
    if have < want:
        name = package.partition(".")[0]
        raise AccessError(
            f"{purpose} needs {name} {least} or later, and this is {installed}. Run "
            f"`pip install --upgrade {name}`."
        )


def require(package: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0]
        raise AccessError(
            f"{purpose} needs {name}. Run `pip install {name}`, or install accessmix with its "
            f"'{extra}' extra. ({error})"
        ) from None
