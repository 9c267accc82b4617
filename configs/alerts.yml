# Prometheus alert rules, to go with grafana.json. They take the scrape job to have lockstep in its name.
groups:
  - name: lockstep
    rules:
      - alert: LockstepDown
        expr: up{job=~".*lockstep.*"} == 0 or absent(up{job=~".*lockstep.*"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Prometheus reaches no gateway"}

      - alert: LockstepModelUnavailable
        expr: lockstep:model_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has no replica: /cluster says why"}

      - alert: LockstepReplicasMissing
        expr: lockstep:replicas_ready < lockstep:replicas_wanted
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} has only {{ $value }} replica(s)"}

      - alert: LockstepRefusingRequests
        expr: rate(lockstep:requests_refused_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} gives up on requests: {{ $labels.reason }}"}

      - alert: LockstepRepeatedFailovers
        expr: lockstep:recent_group_losses >= 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} keeps losing replicas"}

      - alert: LockstepSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One in 20 requests waits over 10 s for {{ $labels.model_name }}"}

      - alert: LockstepCacheTooSmall
        expr: sum without (engine) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} preempts requests for want of KV cache"}

      - alert: LockstepGatewaysOverloaded
        expr: rate(lockstep:event_loop_lag_seconds_sum[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The gateways' event loops are held up: add gateways"}

      - alert: LockstepGpuHot
        expr: lockstep:gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A GPU on {{ $labels.node }} is at {{ $value }} °C"}
