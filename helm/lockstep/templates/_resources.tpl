{{/* A container's resources. Takes what `lockstep.pod` does. */}}
{{- define "lockstep.resources" -}}
{{- $role := index . 1 }}{{ $own := last . -}}
{{- $resources := deepCopy $own.resources -}}
{{- $requests := $resources.requests | default dict }}{{ $limits := $resources.limits | default dict -}}
{{- if eq $role "workers" -}}
  {{- include "lockstep.settleAuto" (list $own $requests $limits) -}}
{{- end -}}
{{- if $own.gpusPerPod -}}
  {{- $_ := set $limits "nvidia.com/gpu" $own.gpusPerPod -}}
  {{- with $own.nccl.rdma.resource }}{{ $_ := set $limits . $own.nccl.rdma.perPod }}{{ end -}}
{{- end -}}
{{- dict "requests" $requests "limits" $limits | toYaml -}}
{{- end }}

{{/* Replaces `auto` by what a pod's ranks need, within what is given. Takes (list workers requests limits). */}}
{{- define "lockstep.settleAuto" -}}
{{- $workers := index . 0 }}{{ $requests := index . 1 }}{{ $limits := index . 2 -}}
{{- $cores := max 2 $workers.cpuRanksPerPod -}}
{{- $needs := dict "cpu" $cores "memory" (print (mul 4 $cores) "Gi") -}}
{{- with $workers.gpusPerPod }}{{ $needs = dict "cpu" (mul 3 .) "memory" (print (mul 12 .) "Gi") }}{{ end -}}
{{- range $name, $need := $needs -}}
  {{- $request := get $requests $name }}{{ $limit := get $limits $name -}}
  {{- if eq (toString $limit) "auto" -}}
    {{- $limit = include "lockstep.exceeds" (list $request $need) | empty | ternary $need $request -}}
    {{- $_ := set $limits $name $limit -}}
  {{- end -}}
  {{- if eq (toString $request) "auto" -}}
    {{- $isCapped := and $limit (include "lockstep.exceeds" (list $need $limit)) -}}
    {{- $_ := set $requests $name (empty $isCapped | ternary $need $limit) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* Not empty if the first of two quantities is the greater. */}}
{{- define "lockstep.exceeds" -}}
{{- if gt (include "lockstep.thousandths" (first .) | int64) (include "lockstep.thousandths" (last .) | int64) }}true{{ end -}}
{{- end }}

{{/* The size of /dev/shm. NCCL's buffers there grow with the GPUs. Takes what `lockstep.pod` does. */}}
{{- define "lockstep.sharedMemory" -}}
{{- $values := (first .).Values -}}
{{- $gpus := (last .).gpusPerPod -}}
{{- eq $values.sharedMemory "auto" | ternary (print (max 1 $gpus) "Gi") $values.sharedMemory -}}
{{- end }}
