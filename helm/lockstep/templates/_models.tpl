{{/* Every model with all of its settings, as a JSON list. Refuses what a schema cannot. */}}
{{- define "lockstep.models" -}}
{{- $entries := .Values.models -}}
{{- if eq (empty .Values.model) (empty $entries) -}}
  {{- fail "set one of model and models" -}}
{{- end -}}
{{- $pools := include "lockstep.workerPools" . | fromJson -}}
{{- $models := list -}}
{{- $names := dict -}}
{{- range $entry := $entries | default (list (dict "model" .Values.model)) -}}
  {{- $model := dict "tensor_parallel_size" 1 "drain_timeout" 300 -}}
  {{- /* An entry's own way of counting replicas sets the shared way aside. */ -}}
  {{- $shared := $.Values.settings | default dict -}}
  {{- if $entry.replicas }}{{ $shared = omit $shared "min_replicas" "max_replicas" "target_requests" "scale_up_delay" "scale_down_delay" }}{{ end -}}
  {{- if $entry.max_replicas }}{{ $shared = omit $shared "replicas" }}{{ end -}}
  {{- range $source := list $shared $entry -}}
    {{- range $key, $value := $source }}{{ $_ := set $model $key $value }}{{ end -}}
  {{- end -}}
  {{- $name := $model.served_model_name | default $model.model -}}
  {{- $poolName := $model.worker_pool | default "workers" -}}
  {{- $pool := get $pools $poolName | default nil | required (printf "%s: worker_pool must be one of %s" $name (keys $pools | sortAlpha | join ", ")) -}}
  {{- $ranksPerPod := int $pool.ranksPerPod -}}
  {{- /* With several pools, a model that names none must be kept off the others. */ -}}
  {{- if $.Values.workerPools }}{{ $_ := set $model "worker_pool" $poolName }}{{ else }}{{ $_ := unset $model "worker_pool" }}{{ end -}}
  {{- /* Not auto, since Serve may build the application before any GPU pod has joined. */ -}}
  {{- $_ := set $model "device" (empty $pool.gpusPerPod | ternary "cpu" "cuda") -}}
  {{- $widest := max $model.tensor_parallel_size $model.prefill_tp -}}
  {{- $stages := $model.pipeline_parallel_size | default 1 | int -}}
  {{- $fits := le (mul $widest $stages) $ranksPerPod -}}
  {{- $_ := set $model "span_nodes" ($fits | ternary "never" "allow") -}}

  {{- $application := include "lockstep.applicationName" $model -}}
  {{- with get $names $application -}}
    {{- fail (printf "%s and %s need served_model_names that differ more" . $name) -}}
  {{- end -}}
  {{- $_ := set $names $application $name -}}
  {{- if and $model.replicas $model.max_replicas -}}
    {{- fail (printf "%s: give either replicas or max_replicas, not both" $name) -}}
  {{- end -}}
  {{- range $key := list "min_replicas" "target_requests" "scale_up_delay" "scale_down_delay" -}}
    {{- if and (hasKey $model $key) (not $model.max_replicas) (not (and $model.prefill_max_replicas (hasSuffix "_delay" $key))) -}}
      {{- fail (printf "%s: %s is for autoscaling, which needs max_replicas" $name $key) -}}
    {{- end -}}
  {{- end -}}
  {{- if gt (int $model.min_replicas) (int $model.max_replicas) -}}
    {{- fail (printf "%s: min_replicas is above max_replicas" $name) -}}
  {{- end -}}
  {{- if and (gt $stages 1) (gt $widest $ranksPerPod) -}}
    {{- fail (printf "%s: a stage must fit in a pod: tensor_parallel_size %d, with more stages, would" $name $ranksPerPod) -}}
  {{- end -}}
  {{- if and (gt $widest $ranksPerPod) (not $pool.groupsAcrossPods) -}}
    {{- fail (printf "%s: a group of %d ranks does not fit in a pod of %s, which holds %d: give it more, or set groupsAcrossPods" $name $widest $poolName $ranksPerPod) -}}
  {{- end -}}
  {{- range $key := list "prefill_max_replicas" "prefill_tp" "prefill_threshold" -}}
    {{- if and (hasKey $model $key) (not $model.prefill_replicas) -}}
      {{- fail (printf "%s: %s needs prefill_replicas" $name $key) -}}
    {{- end -}}
  {{- end -}}
  {{- if and $model.prefill_max_replicas (gt (int $model.prefill_replicas) (int $model.prefill_max_replicas)) -}}
    {{- fail (printf "%s: prefill_replicas is above prefill_max_replicas" $name) -}}
  {{- end -}}
  {{- if and (or $model.prefill_replicas $model.kv_offloading_size) (eq (toString $model.enable_prefix_caching) "false") -}}
    {{- fail (printf "%s: prefill_replicas and kv_offloading_size need prefix caching" $name) -}}
  {{- end -}}
  {{- if and $pool.gpusPerPod (eq (toString $model.dtype) "float32") -}}
    {{- fail (printf "%s: GPUs need a dtype of 16 bits" $name) -}}
  {{- end -}}
  {{- if and (not $pool.gpusPerPod) (eq (toString $model.kernels) "triton") -}}
    {{- fail (printf "%s: the triton kernels need workers.gpusPerPod" $name) -}}
  {{- end -}}
  {{- if and (hasPrefix "/models/" $model.model) (not (or $.Values.weights.claim $.Values.volumes)) -}}
    {{- fail (printf "%s: nothing is mounted at /models without weights.claim" $name) -}}
  {{- end -}}
  {{- $models = append $models $model -}}
{{- end -}}
{{- if and .Values.defaultModel (not (has .Values.defaultModel (values $names))) -}}
  {{- fail (printf "defaultModel must be one of %s" (values $names | sortAlpha | join ", ")) -}}
{{- end -}}
{{- toJson $models -}}
{{- end }}

{{- define "lockstep.applicationName" -}}
{{- $name := .served_model_name | default .model -}}
lockstep-{{ regexReplaceAll "[^A-Za-z0-9_.-]" $name "-" }}
{{- if regexMatch "[^[:ascii:]]" $name }}{{ sha256sum $name | trunc 8 }}{{ end }}
{{- end }}

{{/* The longest drain_timeout, which sets every wait. */}}
{{- define "lockstep.drainSeconds" -}}
{{- $longest := 0.0 -}}
{{- range include "lockstep.models" . | fromJsonArray }}{{ $longest = maxf $longest .drain_timeout }}{{ end -}}
{{- ceil $longest | int -}}
{{- end }}

{{/* A pod that is told to stop first takes calls for as long as a gateway keeps an idle connection. */}}
{{- define "lockstep.stopSeconds" -}}
{{- add 90 (include "lockstep.drainSeconds" .) -}}
{{- end }}
