"""Reads a kernel's SASS, as `nvdisasm` prints it, or its PTX, for what its source cannot show."""

import re
from collections import deque
from itertools import pairwise
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s*(?:/\*[0-9a-f]+\*/\s+)?(?:(@\S+)\s+)?([A-Za-z][\w.:]*)\s*([^;]*);")
_LABEL = r"[.$]L\w+"
_REGISTER = re.compile(r"R(\d+)")
_DOTS = ("HMMA", "HGMMA", "UTCHMMA", "mma.", "wgmma.mma", "tcgen05.mma")
_WRITES_NOTHING = ("ST", "RED", "BRA", "BAR", "R2UR", "R2P", "LDGSTS", "SYNCS", "WARPSYNC")


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    successors: list[int]

    def has(self, *opcodes):
        return self.opcode.partition(".")[0] in opcodes

    @property
    def written(self):
        """The first operand that is no predicate, and the registers that a wide result adds."""
        first = next((each for each in self.operands if not re.match(r"!?U?P", each)), "")
        is_comparison = "SETP" in self.opcode or self.has("FCHK")
        if is_comparison or self.opcode.startswith(_WRITES_NOTHING):
            return set()
        if not (register := re.fullmatch(r"R(\d+)", first)):
            return set()
        suffixes = self.opcode.split(".")
        count = 2 if {"64", "WIDE"} & set(suffixes) or self.opcode == "CS2R" else 1
        count = int(suffixes[-1]) if self.has("LDSM") and suffixes[-1] in "24" else count
        count = 4 if "128" in suffixes else count
        return set(range(int(register[1]), int(register[1]) + count))

    @property
    def left_operand(self):
        """The four registers that a `wgmma` goes on reading, unless it reads shared memory."""
        register = self.has("HGMMA") and _REGISTER.match(self.operands[1])
        return set(range(int(register[1]), int(register[1]) + 4)) if register else set()


def parse(text):
    """SASS or PTX."""
    labels, found = {}, []
    for line in text.splitlines():
        if label := re.match(rf"({_LABEL}):", line):
            labels[label[1]] = len(found)
        elif match := _INSTRUCTION.match(line):
            found.append((match[1], match[2], [each.strip() for each in match[3].split(",")]))
    code = []
    for index, (predicate, opcode, operands) in enumerate(found):
        target = opcode.upper().startswith("BRA") and re.search(_LABEL, operands[-1])
        ends = (target or opcode in ("EXIT", "ret")) and not predicate and len(operands) == 1
        following = [] if ends or index + 1 == len(found) else [index + 1]
        code.append(
            Instruction(opcode, operands, following + ([labels[target[0]]] if target else []))
        )
    return code


def wgmma_hazards(code):
    """The instructions that may overwrite a `wgmma`'s left operand before a wait has retired it.

    Every path is followed from each such `wgmma`, round loops too. `gsb0` commits a group, and a
    wait for at most n groups retires all but the n latest.
    """
    hazards = set()
    for start, instruction in enumerate(code):
        if not (registers := instruction.left_operand):
            continue
        paths, seen = [(start, 0)], set()
        while paths:
            index, commits = state = paths.pop()
            if state in seen:
                continue
            seen.add(state)
            current = code[index]
            if current.opcode.startswith("WARPGROUP.DEPBAR"):
                if commits > int(current.operands[-1], 16):
                    continue
            elif current.has("HGMMA"):
                commits = min(8, commits + ("gsb0" in current.operands))
            elif current.written & registers:
                hazards.add(f"{current.opcode} {', '.join(current.operands)}")
            paths += [(each, commits) for each in current.successors]
    return sorted(hazards)


def main_loop(code):
    """What runs in every iteration: the shortest way from a `dot` round to it again.

    For Blackwell, the first dots stand before the loop.
    """
    dots = (at for at, each in enumerate(code) if each.opcode.startswith(_DOTS))
    return next(filter(None, (_loop_through(code, start) for start in dots)), [])


def _loop_through(code, start):
    before, queue = {}, deque([start])
    while queue and start not in before:
        index = queue.popleft()
        for following in set(code[index].successors) - before.keys():
            before[following] = index
            queue.append(following)
    loop = [start] * (start in before)
    while loop and before[loop[-1]] != start:
        loop.append(before[loop[-1]])
    return [code[index] for index in loop]


def is_serialised(code):
    """Whether the assembler gave up overlapping `wgmma`s, and waits for each in turn."""
    events = [
        each.has("HGMMA") for each in code if each.opcode.startswith(("HGMMA", "WARPGROUP.DEP"))
    ]
    return any(events) and not any(first and second for first, second in pairwise(events))
