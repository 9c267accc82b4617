{{/* Every model with all of its settings, as a JSON list. Refuses what a schema cannot. */}}
{{- define "lockstep.models" -}}
{{- $entries := .Values.models -}}
{{- if eq (empty .Values.model) (empty $entries) -}}
  {{- fail "set one of model and models" -}}
{{- end -}}
{{- $ranksPerPod := include "lockstep.ranksPerPod" . | int -}}
{{- $models := list -}}
{{- $names := dict -}}
{{- range $entry := $entries | default (list (dict "model" .Values.model)) -}}
  {{- $model := dict "tensor_parallel_size" 1 "drain_timeout" 300 -}}
  {{- range $source := list $.Values.settings $entry -}}
    {{- range $key, $value := $source }}{{ $_ := set $model $key $value }}{{ end -}}
  {{- end -}}
  {{- /* Not auto, since Serve may build the application before any GPU pod has joined. */ -}}
  {{- $_ := set $model "device" (empty $.Values.workers.gpusPerPod | ternary "cpu" "cuda") -}}
  {{- $widest := max $model.tensor_parallel_size $model.prefill_tp -}}
  {{- $stages := $model.pipeline_parallel_size | default 1 | int -}}
  {{- $fits := le (mul $widest $stages) $ranksPerPod -}}
  {{- $_ := set $model "span_nodes" ($fits | ternary "never" "allow") -}}

  {{- $name := $model.served_model_name | default $model.model -}}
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
  {{- if and $.Values.workers.gpusPerPod (eq (toString $model.dtype) "float32") -}}
    {{- fail (printf "%s: GPUs need a dtype of 16 bits" $name) -}}
  {{- end -}}
  {{- if and (not $.Values.workers.gpusPerPod) (eq (toString $model.kernels) "triton") -}}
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

{{- define "lockstep.ranksPerPod" -}}
{{ .Values.workers.gpusPerPod | default .Values.workers.cpuRanksPerPod | int }}
{{- end }}

{{- define "lockstep.applicationName" -}}
{{- $name := .served_model_name | default .model -}}
lockstep-{{ regexReplaceAll "[^A-Za-z0-9_.-]" $name "-" }}
{{- if regexMatch "[^[:ascii:]]" $name }}{{ sha256sum $name | trunc 8 }}{{ end }}
{{- end }}

{{/* Each model's decoding groups, and any that prefill, as a JSON list. */}}
{{- define "lockstep.pools" -}}
{{- $pools := list -}}
{{- range include "lockstep.models" . | fromJsonArray -}}
  {{- $fewest := .replicas | default (dig "min_replicas" 1 .) -}}
  {{- $own := list (dict "stageSize" .tensor_parallel_size "fewest" $fewest "most" (.max_replicas | default $fewest)) -}}
  {{- if .prefill_replicas -}}
    {{- $most := .prefill_max_replicas | default .prefill_replicas -}}
    {{- $own = dict "stageSize" (.prefill_tp | default .tensor_parallel_size) "fewest" .prefill_replicas "most" $most "isPrefill" true | append $own -}}
  {{- end -}}
  {{- $stages := .pipeline_parallel_size | default 1 }}{{ $drain := .drain_timeout -}}
  {{- range $own -}}
    {{- $pools = merge . (dict "stages" $stages "size" (mul .stageSize $stages) "drain" $drain) | append $pools -}}
  {{- end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* What the models need of the cluster, as JSON. */}}
{{- define "lockstep.needs" -}}
{{- $ranksPerPod := include "lockstep.ranksPerPod" . | int -}}
{{- $fewest := 0.0 }}{{ $most := 0.0 }}{{ $drain := 0.0 -}}
{{- range include "lockstep.pools" . | fromJsonArray -}}
  {{- $groupsPerPod := div $ranksPerPod .size -}}
  {{- $podsPerGroup := divf .size $ranksPerPod -}}
  {{- if gt (int .stages) 1 }}{{ $podsPerGroup = divf .stages (div $ranksPerPod .stageSize) }}{{ end -}}
  {{- if $groupsPerPod }}{{ $podsPerGroup = divf 1 $groupsPerPod }}{{ end -}}
  {{- $fewest = addf $fewest (mulf $podsPerGroup .fewest) -}}
  {{- $most = addf $most (mulf $podsPerGroup .most) -}}
  {{- $drain = maxf $drain .drain -}}
{{- end -}}
{{- /* A pod that is told to stop takes calls for as long as a gateway keeps an idle connection. */ -}}
{{- $keepAlive := 90 -}}
{{- /* Rounding first keeps six sixths from coming to two pods. */ -}}
{{- dict
  "ranksPerPod" $ranksPerPod
  "fewestPods" (round $fewest 6 | ceil)
  "mostPods" (round $most 6 | ceil)
  "drainSeconds" (ceil $drain)
  "stopSeconds" (ceil $drain | add $keepAlive)
  | toJson -}}
{{- end }}

{{/* What `lockstep serve-config` prints, but with each gateway held to a pod of its own. */}}
{{- define "lockstep.serveConfig" -}}
{{- $models := include "lockstep.models" . | fromJsonArray -}}
{{- $version := .Values.version | default 1 | int -}}
{{- $server := dict "version" $version "host" "0.0.0.0" "gateways" .Values.gateways.pods "models" $models -}}
{{- if .Values.gateways.grpc }}{{ $_ := set $server "grpc_port" 8001 }}{{ end -}}
{{- with .Values.defaultModel }}{{ $_ := set $server "default_model" . }}{{ end -}}
{{- with .Values.allowedOrigins }}{{ $_ := set $server "allowed_origins" . }}{{ end -}}
{{- if not (kindIs "invalid" .Values.responseLifetime) }}{{ $_ := set $server "response_lifetime" (int .Values.responseLifetime) }}{{ end -}}
{{- if (.Values.apiKeysFile).secret }}{{ $_ := set $server "api_keys_file" "/etc/lockstep/keys/keys.yaml" }}{{ end -}}
{{- with .Values.allowedHosts }}{{ $_ := set $server "allowed_hosts" . }}{{ end -}}
{{- if eq (include "lockstep.keySource" .) "none" }}{{ $_ := set $server "api_key_sha256" list }}{{ end -}}
proxy_location: Disabled
logging_config: {enable_access_log: false}
applications:
  - name: lockstep
    route_prefix: /
    import_path: lockstep.deployments.application:gateway
    deployments:
      - name: gateway
        num_replicas: {{ .Values.gateways.pods }}
        graceful_shutdown_timeout_s: {{ add (include "lockstep.needs" . | fromJson).drainSeconds 5 }}
        max_surge_percent: 0
        ray_actor_options: {num_cpus: 0, resources: {lockstep_gateway: 1}}
        user_config: {{- toPrettyJson $server | nindent 10 }}
  {{- range $models }}
  - name: {{ include "lockstep.applicationName" . }}
    route_prefix: null
    import_path: lockstep.deployments.application:model
    {{- $args := omit . "routing" "max_queued_requests" "queue_timeout" "replicas" "max_images" "allowed_media_domains" "prefill_threshold" }}
    {{- $hasFixedPrefill := and .prefill_replicas (not .prefill_max_replicas) }}
    {{- if $hasFixedPrefill }}{{ $_ := set $args "prefill_replicas" 1 }}{{ end }}
    args: {{- set $args "version" $version | toPrettyJson | nindent 6 }}
    deployments:
      - name: groups
        {{- if not .max_replicas }}
        num_replicas: {{ .replicas | default 1 | int }}
        {{- end }}
      {{- if $hasFixedPrefill }}
      - name: prefill
        num_replicas: {{ int .prefill_replicas }}
      {{- end }}
  {{- end }}
{{- end }}
