{{/*
How many worker pods must stay ready for every model to keep a whole group, wherever Ray has put the
groups: one more than could be ready while some model has none. A pod is ready while its ranks serve.
*/}}
{{- define "lockstep.workersToKeep" -}}
{{- $needs := include "lockstep.needs" . | fromJson -}}
{{- $models := include "lockstep.models" . | fromJsonArray -}}
{{- $ranksPerPod := int $needs.ranksPerPod -}}
{{- $fillWholePods := true -}}
{{- range $models }}{{ if mod .tensor_parallel_size $ranksPerPod }}{{ $fillWholePods = false }}{{ end }}{{ end -}}

{{- /* At worst, a group that spans pods takes what room is left, a rank at a time. */ -}}
{{- $podsOfAll := 0 -}}
{{- range $models -}}
  {{- $size := int .tensor_parallel_size -}}
  {{- $podsPerGroup := 1 }}{{ $groupsPerPod := div $ranksPerPod $size -}}
  {{- if gt $size $ranksPerPod -}}
    {{- $podsPerGroup = $fillWholePods | ternary (div $size $ranksPerPod) $size -}}
    {{- $groupsPerPod = $fillWholePods | ternary 1 $ranksPerPod -}}
  {{- end -}}
  {{- $_ := set . "fewestGroups" (max 1 (.replicas | default .min_replicas)) -}}
  {{- $_ := set . "mostGroups" (max .fewestGroups .max_replicas) -}}
  {{- $_ := set . "podsToLose" (divf .fewestGroups $groupsPerPod | ceil) -}}
  {{- $podsOfAll = add $podsOfAll (mul $podsPerGroup .mostGroups) -}}
{{- end -}}

{{- $kept := sub $needs.fewestPods 1 -}}
{{- range $models -}}
  {{- $readyWithoutIt := min (sub $needs.mostPods .podsToLose) (sub $podsOfAll .mostGroups) -}}
  {{- $kept = max $kept (add1 $readyWithoutIt) -}}
{{- end -}}
{{- $kept -}}
{{- end }}
