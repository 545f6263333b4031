"""Tasks compose the stages and write files. Each task's module has `run(job) -> Summary`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.tasks.config import Config

# A task writes here. Its files move up to the run directory once it has succeeded.
STAGING_DIRECTORY = Path(".hydra", "partial")


@dataclass(frozen=True)
class Job:
    config: Config
    output_directory: Path
    working_directory: Path  # the base of relative paths in `config`


@dataclass(frozen=True)
class Summary:
    """A task's terminal output. A sweep prints each job's headline, and each distinct note once."""

    headline: str
    details: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tracking_experiment: str | None = None  # the MLflow experiment's name
    footer: list[str] = field(default_factory=list)  # printed last, and once in a sweep
    error_message: str | None = None  # a partial failure: the files are kept, and the status is 1
    recognition_rate: float | None = None  # the mean, which a sweeper optimizes


def format_path(path: Path | str) -> str:
    """Return `path` relative to the current directory, as it will be after staging."""
    final_path = str(path).replace(f"{os.sep}{STAGING_DIRECTORY}", "")
    return final_path.removeprefix(f"{Path.cwd()}{os.sep}")
