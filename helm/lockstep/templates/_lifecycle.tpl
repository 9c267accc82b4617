{{/* KubeRay's own probes need wget, which the image lacks, and Serve's proxy, which is disabled. */}}
{{- define "lockstep.probes" -}}
livenessProbe: # asks only Ray, so loading a model cannot trip it
  httpGet: {path: /api/healthz, port: 52365}
  initialDelaySeconds: 30
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 60
readinessProbe:
  {{- if eq . "gateways" }}
  httpGet: {path: /v2/health/live, port: 8000} # not /health: a gateway holds calls for a lost group
  {{- else if eq . "workers" }}
  exec: # it has ranks, and all of them serve: a disruption budget counts only such pods
    command:
      - sh
      - -c
      - cd "$LOCKSTEP_RANK_STATES" && [ "$(for pid in *; do [ -d "/proc/$pid" ] && cat "$pid"; done | sort -u)" = serving ]
  {{- else }}
  httpGet: {path: /api/healthz, port: 52365}
  {{- end }}
  periodSeconds: {{ eq . "gateways" | ternary 1 5 }} # a pod whose gateway has died refuses calls
  timeoutSeconds: 5
  failureThreshold: 3
{{- if eq . "gateways" }}
startupProbe: # keeps calls away until every model has first loaded, however long that takes
  httpGet: {path: "/health?all=true", port: 8000}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 1000000
{{- end }}
{{- end }}

{{/* A stream needs all three kinds of pod until it ends. Takes what `lockstep.pod` does. */}}
{{- define "lockstep.preStop" -}}
{{- $role := index . 1 }}{{ $seconds := include "lockstep.stopSeconds" (first .) -}}
{{- if eq $role "gateways" -}}
touch "$LOCKSTEP_DRAIN_FILE"; sleep {{ $seconds }}; rm "$LOCKSTEP_DRAIN_FILE"
{{- else if eq $role "workers" -}}
{{- /* Serve starts successors, and drains each group in time. The raylet ends once its node is empty. */ -}}
ray drain-node --reason=DRAIN_NODE_REASON_PREEMPTION --reason-message=preStop --deadline-remaining-seconds={{ $seconds }}
for second in $(seq {{ $seconds }}); do grep -qsx raylet /proc/[0-9]*/comm || break; sleep 1; done
{{- else -}}
sleep {{ $seconds }}
{{- end -}}
{{- end }}
