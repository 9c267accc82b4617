{{/*
Patches a map in place, much as `kubectl patch` does. Takes (list map patch). Maps are merged, null
deletes, and a list is replaced unless its items have a key: then they are added, or replace their
namesakes. Containers alone are merged with theirs.
*/}}
{{- define "lockstep.patch" -}}
{{- $target := first . -}}
{{- $itemKeys := dict "containers" "name" "initContainers" "name" "env" "name" "volumes" "name"
  "imagePullSecrets" "name" "volumeMounts" "mountPath" "ports" "containerPort" -}}
{{- range $key, $value := last . -}}
  {{- $old := get $target $key }}{{ $itemKey := get $itemKeys $key -}}
  {{- if kindIs "invalid" $value -}}
    {{- $_ := unset $target $key -}}
  {{- else if and (kindIs "map" $value) (kindIs "map" $old) -}}
    {{- include "lockstep.patch" (list $old $value) -}}
  {{- else if and $itemKey (kindIs "slice" $value) (kindIs "slice" $old) -}}
    {{- range $item := $value -}}
      {{- $id := get $item $itemKey | required (printf "podTemplate: each of %s needs a %s" $key $itemKey) | toString -}}
      {{- $namesake := dict -}}
      {{- range $old }}{{ if eq (get . $itemKey | toString) $id }}{{ $namesake = . }}{{ end }}{{ end -}}
      {{- if empty $namesake }}{{ $old = append $old $namesake }}{{ end -}}
      {{- if not (has $key (list "containers" "initContainers")) }}{{ range keys $namesake }}{{ $_ := unset $namesake . }}{{ end }}{{ end -}}
      {{- include "lockstep.patch" (list $namesake $item) -}}
    {{- end -}}
    {{- $_ := set $target $key $old -}}
  {{- else -}}
    {{- $_ := set $target $key $value -}}
  {{- end -}}
{{- end -}}
{{- end }}
