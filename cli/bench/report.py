"""A benchmark's results, as text or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import cycle

import plotille
from rich.table import Column, Table

from lockstep.cli.bench.roofline import Machine
from lockstep.cli.bench.rounds import ENGINE, LOCKSTEP, Contender, Results
from lockstep.cli.bench.tables import rendered
from lockstep.cli.bench.workloads import Workload


@dataclass(frozen=True)
class Report:
    results: Results
    contenders: list[Contender]
    machine: Machine | None
    ceilings: dict[str, float]  # tokens a second, by workload
    sweep: list[Workload]

    def as_json(self) -> str:
        setup = {
            "contenders": {
                each.name: {"version": each.version, "startup_s": each.startup_s}
                for each in self.contenders
            },
            "machine": self.machine,
            "ceiling_tokens_per_s": self.ceilings,
        }
        return json.dumps({**self.results, "setup": setup}, default=asdict, indent=2)

    def as_text(self) -> str:
        parts = (self._table(), *map("\n".join, [self._verdicts(), self._setup()]), self._plot())
        return "\n\n".join(filter(None, parts))

    def _table(self) -> str:
        headings = ["first token, ms", "next token, ms", "worst gap, ms", "tokens/s", "first is"]
        headings += ["of ceiling"] if self.ceilings else []
        figures = (Column(heading, justify="right") for heading in headings)
        table = Table("workload", "server", *figures, box=None, pad_edge=False)
        for workload, by_contender in self.results.items():
            first = next(iter(by_contender.values()))
            for name, result in by_contender.items():
                rate = result.tokens_per_s
                table.add_row(
                    workload,
                    name,
                    f"{result.first_token_ms:.0f}",
                    "" if result.inter_token_ms is None else f"{result.inter_token_ms:.1f}",
                    "" if result.worst_gap_ms is None else f"{result.worst_gap_ms:.0f}",
                    f"{rate:.1f}",
                    "" if result is first else f"{first.tokens_per_s / rate:.2f}x",
                    *(
                        [f"{rate / ceiling:.0%}"]
                        if (ceiling := self.ceilings.get(workload))
                        else []
                    ),
                )
        return rendered(table)

    def _verdicts(self) -> Iterator[str]:
        for workload, by_contender in self.results.items():
            rates = {name: result.tokens_per_s for name, result in by_contender.items()}
            first, *others = (name for name in rates if name != ENGINE)
            if others:
                best = max(others, key=rates.__getitem__)
                ratio = rates[first] / rates[best]
                yield f"{workload}: {first} has {ratio:.2f}x the rate of the best other, {best}"
            if ENGINE in rates:
                served, alone = by_contender[LOCKSTEP], by_contender[ENGINE]
                yield (
                    f"{workload}: serving costs {1 - rates[LOCKSTEP] / rates[ENGINE]:.1%} of the "
                    f"rate and {served.first_token_ms - alone.first_token_ms:.0f} ms of first token"
                )

    def _setup(self) -> Iterator[str]:
        for each in self.contenders:
            if each.startup_s is not None:
                yield f"{each.name} ({each.version}) started in {each.startup_s:.1f} s"
        if machine := self.machine:
            peaks = {"float32": machine.float32_flops, machine.factors: machine.matmul_flops}
            yield (
                f"{machine.cores} core(s) read memory at {machine.read_bytes_per_s / 1e9:.1f} GB/s"
                ", and peak at "
                + " and ".join(f"{rate / 1e9:.0f} GOP/s in {kind}" for kind, rate in peaks.items())
            )
            ceilings = (f"{rate:.0f} for {name}" for name, rate in self.ceilings.items())
            yield f"Ceilings, in tokens/s: {', '.join(ceilings)}"

    def _plot(self) -> str:
        if not self.sweep:
            return ""
        figure = plotille.Figure()
        figure.width, figure.height, figure.with_colors, figure.origin = 60, 16, False, False
        figure.x_label, figure.y_label = "tokens/s", "next token, ms"
        figure.register_label_formatter(float, _axis_label)
        figure.set_x_limits(min_=0)
        figure.set_y_limits(min_=0)
        key = []
        for contender, marker in zip(self.contenders, cycle("ox+*#@%")):
            points = [self.results[workload.name][contender.name] for workload in self.sweep]
            rates = [point.tokens_per_s for point in points]
            figure.plot(rates, [point.inter_token_ms for point in points], marker=marker)
            key.append(f"{marker} {contender.name}")
        counts = ", ".join(str(workload.clients) for workload in self.sweep)
        return f"{figure.show()}\n{'   '.join(key)}   at {counts} streams"


def _axis_label(val: float, chars: int, delta: float, left: bool = False) -> str:
    """plotille names the parameters."""
    return f"{val:{'<' if left else '>'}{chars}.{0 if delta >= 50 else 1}f}"
