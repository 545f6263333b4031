"""Errors that the user can correct."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


class InputError(ValueError):
    """Bad input. The message is one line that names the file or key, and the remedy."""


class UnreachableError(InputError):
    """A T that the scheme or the pool cannot supply. An experiment skips such a job."""


class ComponentError(InputError):
    """A user's component raised. The cause has its traceback."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message, without its final period."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def is_user_defined(method: object) -> bool:
    return not method.__module__.startswith("pipeline.")


@contextmanager
def wrap_component_error(key: str, component: object) -> Iterator[None]:
    """Convert an error from a user's component to one line with its name, file and line.

    If `component` is an instance, the block only calls it, and every error is its own. If it is a
    `_target_` string, only an error whose traceback passes through that target is.
    """
    try:
        yield
    except ComponentError:
        raise
    except (Exception, SystemExit) as error:
        is_target = isinstance(component, str)
        name = f"{key}={component}" if is_target else f"{key} {type(component).__name__}"
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        # An InputError already has its message, even if a user's subclass raised it.
        for cause in (cause for cause in reversed(causes) if not isinstance(cause, InputError)):
            for frame, line in reversed(list(traceback.walk_tb(cause.__traceback__))):
                if not is_target or _is_target_frame(frame, str(component)):
                    raise ComponentError(
                        f"your own {name} raised {type(cause).__name__} at "
                        f"{Path(frame.f_code.co_filename).name}, line {line} "
                        f"({get_first_line(cause)}): check its code and its keys."
                    ) from error
        raise


def _is_target_frame(frame: FrameType, target: str) -> bool:
    module_name, _, name = target.rpartition(".")
    definition = getattr(sys.modules.get(module_name), name, None)
    frame_module = frame.f_globals.get("__name__", "")
    if frame_module.startswith("pipeline."):
        return False
    if isinstance(definition, type) and "self" in frame.f_locals:
        return type(frame.f_locals["self"]) is definition
    return frame_module == getattr(definition, "__module__", module_name)
