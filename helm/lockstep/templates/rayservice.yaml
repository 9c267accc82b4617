{{- $cluster := include "lockstep.cluster" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- if eq .Values.upgradeStrategy "Replace" }}
  # A changed cluster has a new name, so Helm deletes the old one and its pods make room.
  name: {{ include "lockstep.name" . }}-{{ sha256sum $cluster | trunc 8 }}
  {{- else }}
  name: {{ include "lockstep.name" . }}
  {{- end }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  upgradeStrategy: {type: NewCluster}
  rayClusterDeletionDelaySeconds: {{ max 60 (include "lockstep.drainSeconds" .) }}
  excludeHeadPodFromServeSvc: true # or KubeRay would probe the head for a proxy
  rayClusterConfig: {{- $cluster | nindent 4 }}
  serveConfigV2: |
    {{- include "lockstep.serveConfig" . | nindent 4 }}
