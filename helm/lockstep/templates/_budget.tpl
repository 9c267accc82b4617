{{/*
How many worker pods must stay ready for every model to keep a whole group, wherever Ray has put the
groups: one more than could be ready while some model has none. A pod is ready while its ranks serve.
Takes one of `lockstep.poolsInUse`.
*/}}
{{- define "lockstep.workersToKeep" -}}
{{- $pool := . -}}
{{- $ranksPerPod := int $pool.ranksPerPod -}}
{{- $fillWholePods := true -}}
{{- range $pool.groups }}{{ if or (mod .size $ranksPerPod) (and (gt (int .stages) 1) (mod $ranksPerPod .stageSize)) }}{{ $fillWholePods = false }}{{ end }}{{ end -}}

{{- /* At worst, a group that spans pods takes what room is left, a rank at a time. */ -}}
{{- $podsOfAll := 0 -}}
{{- range $pool.groups -}}
  {{- $size := int .size -}}
  {{- $podsPerGroup := 1 }}{{ $groupsPerPod := div $ranksPerPod $size -}}
  {{- if gt $size $ranksPerPod -}}
    {{- $podsPerGroup = $fillWholePods | ternary (div $size $ranksPerPod) $size -}}
    {{- $groupsPerPod = $fillWholePods | ternary 1 $ranksPerPod -}}
  {{- end -}}
  {{- $_ := set . "fewestGroups" (max 1 .fewest) -}}
  {{- $_ := set . "mostGroups" (max .fewestGroups .most) -}}
  {{- $_ := set . "podsToLose" (divf .fewestGroups $groupsPerPod | ceil) -}}
  {{- $podsOfAll = add $podsOfAll (mul $podsPerGroup .mostGroups) -}}
{{- end -}}

{{- $kept := sub $pool.fewestPods 1 -}}
{{- range $pool.groups -}}
  {{- $readyWithoutIt := min (sub $pool.mostPods .podsToLose) (sub $podsOfAll .mostGroups) -}}
  {{- if not .isPrefill }}{{ $kept = max $kept (add1 $readyWithoutIt) }}{{ end -}}
{{- end -}}
{{- $kept -}}
{{- end }}
