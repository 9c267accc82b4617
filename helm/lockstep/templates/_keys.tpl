{{/* Where the gateways get their keys: secret, env, generated or none. */}}
{{- define "lockstep.keySource" -}}
{{- $isInEnv := hasKey (.Values.env | default dict) "LOCKSTEP_API_KEY" -}}
{{- /* Under --reuse-values, `enabled` may be missing. */ -}}
{{- if not (dig "enabled" true .Values.apiKeys) -}}
  {{- if or .Values.apiKeys.secret $isInEnv (.Values.apiKeysFile).secret -}}
    {{- fail "apiKeys.enabled is false, so give neither apiKeys.secret nor env.LOCKSTEP_API_KEY nor apiKeysFile" -}}
  {{- end -}}
none
{{- else if .Values.apiKeys.secret -}}
secret
{{- else -}}
{{ $isInEnv | ternary "env" "generated" }}
{{- end -}}
{{- end }}

{{/* The Secret that holds the keys, if one does, as JSON in the form of `apiKeys`. */}}
{{- define "lockstep.apiKeys" -}}
{{- if eq (include "lockstep.keySource" .) "generated" -}}
{{- dict "secret" (print (include "lockstep.name" .) "-api-key") "key" "keys" | toJson -}}
{{- else -}}
{{- toJson .Values.apiKeys -}}
{{- end -}}
{{- end }}
