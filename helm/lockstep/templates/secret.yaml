{{- if eq (include "lockstep.keySource" .) "generated" }}
{{- $keys := include "lockstep.apiKeys" . | fromJson }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace $keys.secret }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $keys.secret }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # an old cluster's gateways may still need it, as may a rollback
# `helm template` cannot look the key up, and draws another. The API server refuses to store that.
immutable: true
data:
  {{ $keys.key }}: {{ dig "data" $keys.key (randAlphaNum 43 | b64enc) $stored }}
{{- end }}
