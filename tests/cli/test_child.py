import subprocess
import sys

import psutil
import pytest

from lockstep.cli.main import main
from support.servers import is_gone, wait_until

OWNER = """
import os, sys
from lockstep.cli.client.child import child
with child("sleeper", ["sh", "-c", "sleep 600 & echo; wait"], {}, converses=True) as sleeper:
    sleeper.keeper.stdout.readline()
    sleeper.suspend()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_suspended_program_and_its_children_end_with_their_owner(is_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", OWNER], **pipes) as owner:
        owner.stdout.readline()
        keeper, *family = psutil.Process(owner.pid).children(recursive=True)
        assert len(family) == 2
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in family))
        if is_killed:
            owner.kill()
    wait_until(lambda: all(map(is_gone, [keeper, *family])))


def test_a_server_s_complaint_becomes_the_command_s(tiny_model):
    with pytest.raises(SystemExit, match=r"^lockstep: --tensor-parallel-size: input should be"):
        main(["chat", str(tiny_model), "--no-exact", "--tp", "0"])
