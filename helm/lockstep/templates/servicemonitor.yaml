{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- $key := empty .apiKey.secret | ternary (include "lockstep.apiKeys" $ | fromJson) .apiKey }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "lockstep.name" $ }}
  labels: {{- merge (include "lockstep.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lockstep.selector" $ | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      relabelings: # each gateway reports the whole cluster, so make them one target
        - targetLabel: __address__
          replacement: {{ include "lockstep.name" $ }}.{{ $.Release.Namespace }}.svc:{{ $.Values.service.port }}
        - {action: labeldrop, regex: pod}
      {{- if $key.secret }}
      authorization:
        credentials: {{ include "lockstep.secretKey" $key }}
      {{- end }}
{{- end }}
{{- end }}
