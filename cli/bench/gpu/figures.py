"""What the GPU benchmark finds, and how that is shown."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from rich.table import Column, Table

from lockstep.cli.bench.tables import rendered

OURS = "Lockstep"


@dataclass(frozen=True)
class Card:
    kernels: str
    bytes_per_s: float
    flops: float


@dataclass(frozen=True)
class KernelFigure:
    shape: str
    kernel: str
    seconds: float
    baseline: str
    baseline_seconds: float


@dataclass(frozen=True)
class EngineFigure:
    shape: str
    workload: str
    engine: str
    step_seconds: float
    tokens_per_s: float
    share_of_bandwidth: float
    share_of_arithmetic: float


@dataclass(frozen=True)
class Profile:
    shape: str
    workload: str
    shares: dict[str, float]  # of the GPU's time, by kernel


@dataclass(frozen=True)
class Failure:
    shape: str
    workload: str
    engine: str
    error: str


Finding = Card | KernelFigure | EngineFigure | Profile | Failure
Kind = TypeVar("Kind")

_KEYS = {
    Card: "cards",
    KernelFigure: "kernels",
    EngineFigure: "engines",
    Profile: "profiles",
    Failure: "failures",
}


def as_json(findings: Sequence[Finding]) -> dict[str, Any]:
    lists = {key: list(map(asdict, _of(kind, findings))) for kind, key in _KEYS.items()}
    return {"card": lists.pop("cards")[0], **lists}


def as_text(findings: Sequence[Finding]) -> str:
    lines = [summary(each) for each in findings if isinstance(each, Card | KernelFigure)]
    notes = [summary(each) for each in findings if isinstance(each, Profile | Failure)]
    parts = ["\n".join(lines), _table(list(_of(EngineFigure, findings))), *notes]
    return "\n\n".join(parts)


def summary(finding: Finding) -> str:
    match finding:
        case Card(kernels, bytes_per_s, flops):
            return f"{kernels}: {bytes_per_s / 1e9:,.0f} GB/s and {flops / 1e12:,.0f} TFLOP/s"
        case KernelFigure(shape, kernel, seconds, baseline, theirs):
            rate = f"{theirs / seconds:.2f}x the rate of {baseline}"
            return f"{shape}, {kernel}: {seconds * 1e3:.3f} ms, {rate}"
        case EngineFigure(shape, workload, engine, seconds, _, bandwidth, arithmetic):
            shares = f"{bandwidth:.0%} of bandwidth, {arithmetic:.0%} of arithmetic"
            return f"{shape}, {workload}, {engine}: {seconds * 1e3:.2f} ms a step, {shares}"
        case Profile(shape, workload, by_kernel):
            rows = (f"{share:6.1%}  {name}" for name, share in by_kernel.items())
            return "\n".join([f"{shape}, {workload}, by kernel:", *rows])
        case Failure(shape, workload, engine, error):
            return f"{shape}, {workload}: {engine} failed. {error}"


def _of(kind: type[Kind], findings: Sequence[Finding]) -> Iterator[Kind]:
    return (each for each in findings if isinstance(each, kind))


def _table(figures: list[EngineFigure]) -> str:
    headings = ("step, ms", "tokens/s", "of bandwidth", "of arithmetic", f"{OURS} is")
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("shape", "workload", "engine", *columns, box=None, pad_edge=False)
    groups: dict[tuple[str, str], list[EngineFigure]] = {}
    for each in figures:
        groups.setdefault((each.shape, each.workload), []).append(each)
    for group in groups.values():
        ours = next((each for each in group if each.engine == OURS), None)
        for each in group:
            table.add_row(
                *(each.shape, each.workload, each.engine),
                f"{each.step_seconds * 1e3:.2f}",
                f"{each.tokens_per_s:,.0f}",
                f"{each.share_of_bandwidth:.0%}",
                f"{each.share_of_arithmetic:.0%}",
                f"{each.step_seconds / ours.step_seconds:.2f}x"
                if ours and each is not ours
                else "",
            )
    return rendered(table)
