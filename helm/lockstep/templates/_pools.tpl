{{/* Every pool of workers by its name, as JSON. Each is `workers`, but for the keys that it gives. */}}
{{- define "lockstep.workerPools" -}}
{{- $pools := dict -}}
{{- range $name, $own := merge (dict "workers" dict) (.Values.workerPools | default dict) -}}
  {{- $pool := set (deepCopy $.Values.workers) "nccl" (deepCopy $.Values.nccl) -}}
  {{- range $key, $value := omit $own "resources" "nccl" }}{{ $_ := set $pool $key $value }}{{ end -}}
  {{- include "lockstep.patch" (list $pool (pick $own "resources" "nccl")) -}}
  {{- $_ := set $pool "path" (eq $name "workers" | ternary $name (print "workerPools." $name)) -}}
  {{- $_ := set $pool "ranksPerPod" ($pool.gpusPerPod | default $pool.cpuRanksPerPod) -}}
  {{- $_ := set $pool "podTemplates" (list $.Values.workers.podTemplate ($own).podTemplate | compact) -}}
  {{- if and $pool.gpusPerPod (gt (int ($own).cpuRanksPerPod) 1) -}}
    {{- fail (printf "workerPools.%s: cpuRanksPerPod needs gpusPerPod: 0" $name) -}}
  {{- end -}}
  {{- if and ($own).nccl (not $pool.gpusPerPod) -}}
    {{- fail (printf "workerPools.%s: nccl needs gpusPerPod" $name) -}}
  {{- end -}}
  {{- $_ := set $pools $name $pool -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* Each model's decoding groups, and any that prefill, as a JSON list. */}}
{{- define "lockstep.groups" -}}
{{- $groups := list -}}
{{- range include "lockstep.models" . | fromJsonArray -}}
  {{- $fewest := .replicas | default (dig "min_replicas" 1 .) -}}
  {{- $own := list (dict "stageSize" .tensor_parallel_size "fewest" $fewest "most" (.max_replicas | default $fewest)) -}}
  {{- if .prefill_replicas -}}
    {{- $most := .prefill_max_replicas | default .prefill_replicas -}}
    {{- $own = dict "stageSize" (.prefill_tp | default .tensor_parallel_size) "fewest" .prefill_replicas "most" $most "isPrefill" true | append $own -}}
  {{- end -}}
  {{- $stages := .pipeline_parallel_size | default 1 }}{{ $pool := .worker_pool | default "workers" -}}
  {{- range $own -}}
    {{- $groups = merge . (dict "stages" $stages "size" (mul .stageSize $stages) "pool" $pool) | append $groups -}}
  {{- end -}}
{{- end -}}
{{- toJson $groups -}}
{{- end }}

{{/* The pools that hold a model, as JSON. Each also has its `groups`, `fewestPods` and `mostPods`. */}}
{{- define "lockstep.poolsInUse" -}}
{{- $groups := include "lockstep.groups" . | fromJsonArray -}}
{{- $inUse := dict -}}
{{- range $name, $pool := include "lockstep.workerPools" . | fromJson -}}
  {{- $own := list }}{{ $fewest := 0.0 }}{{ $most := 0.0 -}}
  {{- range $groups }}{{ if eq .pool $name }}{{ $own = append $own . }}{{ end }}{{ end -}}
  {{- range $own -}}
    {{- $groupsPerPod := div $pool.ranksPerPod .size -}}
    {{- $podsPerGroup := divf .size $pool.ranksPerPod -}}
    {{- if gt (int .stages) 1 }}{{ $podsPerGroup = divf .stages (div $pool.ranksPerPod .stageSize) }}{{ end -}}
    {{- if $groupsPerPod }}{{ $podsPerGroup = divf 1 $groupsPerPod }}{{ end -}}
    {{- $fewest = addf $fewest (mulf $podsPerGroup .fewest) -}}
    {{- $most = addf $most (mulf $podsPerGroup .most) -}}
  {{- end -}}
  {{- if $own -}}
    {{- /* Rounding first keeps six sixths from coming to two pods. */ -}}
    {{- $needs := dict "groups" $own "fewestPods" (round $fewest 6 | ceil) "mostPods" (round $most 6 | ceil) -}}
    {{- range $key, $value := $needs }}{{ $_ := set $pool $key $value }}{{ end -}}
    {{- $_ := set $inUse $name $pool -}}
  {{- else if ne $name "workers" -}}
    {{- fail (printf "workerPools.%s holds no model: give one `worker_pool: %s`" $name $name) -}}
  {{- end -}}
{{- end -}}
{{- $gpus := 0 }}{{ range $inUse }}{{ $gpus = max $gpus .gpusPerPod }}{{ end -}}
{{- with .Values.nccl -}}
  {{- if and (not $gpus) (or .interface .rdma.resource .rdma.adapters (not (kindIs "invalid" .rdma.gidIndex))) -}}
    {{- fail "nccl needs a pool with gpusPerPod" -}}
  {{- end -}}
{{- end -}}
{{- toJson $inUse -}}
{{- end }}
