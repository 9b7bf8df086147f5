"""What main.py needs from each language."""

import abc
from typing import Dict, List

Variables = Dict[str, str]


class CellError(Exception):
    """A failure that is reported under `name`, with no Python traceback."""

    def __init__(self, name: str, value: str) -> None:
        super().__init__(value)
        self.name = name


class Language(abc.ABC):
    @abc.abstractmethod
    def run(self, code: str, env: Variables) -> None:
        """Runs a cell, with `env` set only for it. An interrupt raises KeyboardInterrupt here."""

    def export(self, variables: Variables) -> None:
        """Sets variables for all later cells. os.environ has them already."""

    def reseed(self) -> None:
        """Makes this copy's random numbers its own. The guest's kernel has been reseeded."""

    def idle(self, requests: int) -> None:
        """May do background work, until that descriptor is readable."""

    def rehearsal(self) -> List[str]:
        """Cells to run before a template is saved."""
        return []

    def end_rehearsal(self) -> None:
        """Forgets those cells."""
