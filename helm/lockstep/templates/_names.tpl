{{/* KubeRay allows a RayService 47 characters, and `Replace` adds nine to these. */}}
{{- define "lockstep.name" -}}
{{- $name := contains "lockstep" .Release.Name | ternary .Release.Name (print .Release.Name "-lockstep") -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,37}$" $name) -}}
{{- fail (printf "choose another release name: %s must start with a letter, have no dot, and fit in 38 characters" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* Not app.kubernetes.io/name, which KubeRay sets on pods and selects them by. */}}
{{- define "lockstep.selector" -}}
app.kubernetes.io/part-of: lockstep
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "lockstep.labels" -}}
{{ include "lockstep.selector" . }}
app.kubernetes.io/name: lockstep
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* Takes a value such as `apiKeys`. */}}
{{- define "lockstep.secretKey" -}}
{{- dict "name" .secret "key" .key | toJson -}}
{{- end }}
