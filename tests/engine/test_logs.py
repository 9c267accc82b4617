import json
import os
import subprocess
import sys
from datetime import UTC, datetime

SCRIPT = """
import logging, sys
from lockstep.engine.logs import configure_logs, log_event
configure_logs(*sys.argv[1:])
logger = logging.getLogger("lockstep.any")
log_event(logger, "100% done", name='a "b"\\nc=d', count=0, absent=None)
logger.error("It failed", exc_info=ValueError("why"))
"""


def logged(level, format, **environment):
    command = [sys.executable, "-P", "-c", SCRIPT, level, format]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return result.stderr.splitlines()


def test_a_line_of_text_is_dated_and_no_value_can_pass_for_another():
    time, rest = logged("info", "text")[0].split(" ", 1)
    assert abs(datetime.fromisoformat(time) - datetime.now(UTC)).total_seconds() < 600
    assert rest == r'INFO 100% done name="a \"b\"\nc=d" count=0'


def test_json_is_an_object_to_a_line_with_any_traceback_and_may_go_to_a_file_too(tmp_path):
    lines = logged("info", "json", LOCKSTEP_LOG_FILE=str(file := tmp_path / "log"))
    event, failure = map(json.loads, lines)
    assert (event["message"], event["name"], event["count"]) == ("100% done", 'a "b"\nc=d', 0)
    assert (failure["level"], failure["exception"]) == ("ERROR", "ValueError: why")
    assert file.read_text().splitlines() == lines


def test_the_level_holds_and_a_file_that_cannot_be_written_is_named(tmp_path):
    warning, failure = map(json.loads, logged("warning", "json", LOCKSTEP_LOG_FILE=str(tmp_path)))
    assert warning["message"] == "$LOCKSTEP_LOG_FILE cannot be written: Is a directory"
    assert failure["message"] == "It failed"
