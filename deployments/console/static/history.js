// Rates and mean latencies, from successive readings of /metrics.

export const WINDOW_S = 120;

export class History {
  points = []; // {time, tokensPerS, firstTokenMs, nextTokenMs}; a figure is null if it is unknown
  #previous = null;

  add(exposition, time) {
    const [before, now] = [this.#previous, { time, totals: totalsOf(exposition) }];
    this.#previous = now;
    if (!before) return;
    const gain = (name) => now.totals.get(`vllm:${name}`) - before.totals.get(`vllm:${name}`);
    const meanMs = (name) => {
      const count = gain(`${name}_seconds_count`);
      return count > 0 ? (1000 * gain(`${name}_seconds_sum`)) / count : null;
    };
    const tokens = gain("generation_tokens_total"); // below zero after a restart
    this.points = this.points.filter((point) => point.time > time - WINDOW_S);
    this.points.push({
      time,
      tokensPerS: tokens >= 0 ? tokens / (time - before.time) : null,
      firstTokenMs: meanMs("time_to_first_token"),
      nextTokenMs: meanMs("inter_token_latency"),
    });
  }
}

/** Each name's samples, summed over their labels. */
function totalsOf(exposition) {
  const totals = new Map();
  for (const line of exposition.split("\n")) {
    const [, name, value] = line.match(/^([\w:]+)(?:\{.*\})? (\S+)$/s) ?? [];
    if (name) totals.set(name, (totals.get(name) ?? 0) + Number(value));
  }
  return totals;
}
