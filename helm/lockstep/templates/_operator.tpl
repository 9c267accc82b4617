{{/*
KubeRay adds its finalizer by writing the whole RayService back, as its Go types spell it. It then
owns every field that it respelled, and Helm's server-side apply conflicts with it. A list of worker
groups is a single field, so the chart spells all of a pod as KubeRay would.
*/}}

{{/* Respells a map or list in place: no empty fields, and canonical quantities. */}}
{{- define "lockstep.respell" -}}
{{- $maps := list "annotations" "labels" "matchLabels" "nodeSelector" "options" "volumeAttributes" -}}
{{- $omittedIfEmpty := concat $maps (list
  "effect" "hostIPC" "hostNetwork" "hostPID" "key" "medium" "operator" "priorityClassName" "readOnly"
  "schedulerName" "subPath" "subPathExpr" "value") -}}
{{- if kindIs "slice" . -}}
  {{- range . }}{{ include "lockstep.respell" . }}{{ end -}}
{{- else if kindIs "map" . -}}
  {{- with .volumeClaimTemplate }}{{ $_ := set . "metadata" (.metadata | default dict) }}{{ end -}}
  {{- range $key, $value := . -}}
    {{- $isOmitted := or (has $key $omittedIfEmpty) (has (kindOf $value) (list "slice" "invalid")) -}}
    {{- if and $isOmitted (empty $value) -}}
      {{- $_ := unset $ $key -}}
    {{- else if has $key (list "requests" "limits") -}}
      {{- range $name, $amount := $value }}{{ $_ := set $value $name (include "lockstep.quantity" $amount) }}{{ end -}}
      {{- if empty $value }}{{ $_ := unset $ $key }}{{ end -}}
    {{- else if eq $key "sizeLimit" -}}
      {{- $_ := set $ $key (include "lockstep.quantity" $value) -}}
    {{- else if not (has $key $maps) -}}
      {{- include "lockstep.respell" $value -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A quantity as Kubernetes writes it: a whole number of the largest unit that allows one. */}}
{{- define "lockstep.quantity" -}}
{{- $thousandths := include "lockstep.thousandths" . | int64 -}}
{{- $units := list "m" "" "k" "M" "G" "T" -}}
{{- if hasSuffix "i" (toString .) }}{{ $units = list "m" "" "k" "Ki" "Mi" "Gi" "Ti" }}{{ end -}}
{{- $text := toString . -}}
{{- range $unit := $thousandths | empty | ternary list $units -}}
  {{- $size := include "lockstep.thousandths" (print 1 $unit) | int64 -}}
  {{- if not (mod $thousandths $size) }}{{ $text = print (div $thousandths $size) $unit }}{{ end -}}
{{- end -}}
{{- $text -}}
{{- end }}

{{/* A quantity in thousandths of its base unit, rounded up; 0 if its unit is not listed here. */}}
{{- define "lockstep.thousandths" -}}
{{- $sizes := dict "m" 0.001 "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12
  "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- mulf (trimSuffix $unit (toString .)) (get $sizes $unit) 1000 | ceil | int64 -}}
{{- end }}
