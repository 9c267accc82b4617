{{- if .Values.disruptionBudget.enabled }}
{{- $counts := dict "head" (empty .Values.redis.address | ternary 1 0) "gateways" (sub .Values.gateways.pods 1 | max 1) }}
{{- $pools := include "lockstep.poolsInUse" . | fromJson }}
{{- range $name, $pool := $pools }}{{ $_ := set $counts $name (include "lockstep.workersToKeep" $pool | int) }}{{ end }}
{{- /* Pods that an operator owns can take only minAvailable, and only as a count. */}}
{{- range $name, $count := $counts }}
{{- if gt $count 0 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "lockstep.name" $ }}-{{ $name }}
  labels: {{- include "lockstep.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lockstep.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ hasKey $pools $name | ternary "workers" $name }}
      {{- if and $.Values.workerPools (hasKey $pools $name) }}
      lockstep/pool: {{ quote $name }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
