"""One log format for every Lockstep process: lines of text, or of JSON."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

FILE_VARIABLE = "LOCKSTEP_LOG_FILE"
"""Names a file that gets every line too. Ray keeps an actor's stderr in files of its own."""

_LOGGERS = ("lockstep", "opentelemetry")


def log_to_stderr() -> None:
    """Starts logging, as text, unless this process has."""
    if not logging.getLogger("lockstep").handlers:
        configure_logs("info", "text")


def configure_logs(level: LogLevel, format: LogFormat) -> None:
    logger, problem = logging.getLogger("lockstep"), None
    if not logger.handlers:
        handlers: list[logging.Handler] = [logging.StreamHandler()]
        if path := os.environ.get(FILE_VARIABLE):
            try:
                handlers.append(logging.FileHandler(path, encoding="utf-8"))
            except OSError as error:
                problem = error.strerror
        for each in map(logging.getLogger, _LOGGERS):
            each.handlers, each.propagate = handlers[:], False
    logger.setLevel(level.upper())
    for handler in logger.handlers:
        handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    if problem:
        logger.warning("$%s cannot be written: %s", FILE_VARIABLE, problem)


@contextmanager
def deferring_logs() -> Iterator[None]:
    """Holds lines back until the end of the block, which may yet learn how to write them."""
    logger, held = logging.getLogger("lockstep"), list[logging.LogRecord]()

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    for handler in logger.handlers:
        handler.addFilter(hold)
    try:
        yield
    finally:
        for handler in logger.handlers:
            handler.removeFilter(hold)
        for record in dict.fromkeys(held):
            if logger.isEnabledFor(record.levelno):
                logger.handle(record)


def log_event(logger: logging.Logger, message: str, **fields: Any) -> None:
    """Logs figures that a program may want: as keys in JSON, and as `name=value` in text."""
    known = {name: value for name, value in fields.items() if value not in (None, "")}
    logger.info("%s", message, extra={"fields": known})


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {}).items()
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields)
        return " ".join([_time_of(record), record.levelname, record.message, *pairs])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _time_of(record),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
