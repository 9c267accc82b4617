{{- if .Values.disruptionBudget.enabled }}
{{- /* Pods that an operator owns can take only minAvailable, and only as a count. */}}
{{- range $role, $count := dict
  "head" (empty .Values.redis.address | ternary 1 0)
  "gateways" (sub .Values.gateways.pods 1 | max 1)
  "workers" (include "lockstep.workersToKeep" . | int) }}
{{- if gt $count 0 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "lockstep.name" $ }}-{{ $role }}
  labels: {{- include "lockstep.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "lockstep.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
{{- end }}
