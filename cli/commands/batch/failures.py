"""Tells the user of a batch's failed lines, and of each cause only once."""

import sys
from pathlib import Path

from tqdm import tqdm

from lockstep.cli.commands.batch.output import Record
from lockstep.engine.errors import LockstepError


class Failures:
    """Counts a run's failed lines, and prints the first of each cause."""

    def __init__(self, source: Path, advice_for_unknown_model: str) -> None:
        self.count = 0
        self._source = source
        self._advice = advice_for_unknown_model
        self._shown: set[int] = set()  # hashes of messages, which may be many and long

    def note(self, record: Record) -> None:
        if not (error := record.error):
            return
        self.count += 1
        if hash(error.message) not in self._shown:
            self._shown.add(hash(error.message))
            is_unknown = record.response and record.response.status_code == 404
            advice = f" ({self._advice})" if is_unknown else ""
            tqdm.write(f"{self._source}, line {error.line}: {error.message}{advice}", sys.stderr)

    def require_none(self, total: int) -> None:
        if self.count:
            repeats = self.count - len(self._shown)
            unshown = f" ({repeats:,} for a cause shown above, as their records say)"
            raise LockstepError(
                f"{self.count:,} of {total:,} lines failed{unshown if repeats else ''}; "
                "a second run tries only those"
            )
