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
  {{- $fits := le (int $model.tensor_parallel_size) $ranksPerPod -}}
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
    {{- if and (hasKey $model $key) (not $model.max_replicas) -}}
      {{- fail (printf "%s: %s is for autoscaling, which needs max_replicas" $name $key) -}}
    {{- end -}}
  {{- end -}}
  {{- if gt (int $model.min_replicas) (int $model.max_replicas) -}}
    {{- fail (printf "%s: min_replicas is above max_replicas" $name) -}}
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

{{/* What the models need of the cluster, as JSON. */}}
{{- define "lockstep.needs" -}}
{{- $ranksPerPod := include "lockstep.ranksPerPod" . | int -}}
{{- $fewest := 0.0 }}{{ $most := 0.0 }}{{ $drain := 0.0 -}}
{{- range include "lockstep.models" . | fromJsonArray -}}
  {{- $groupsPerPod := div $ranksPerPod .tensor_parallel_size -}}
  {{- $podsPerGroup := divf .tensor_parallel_size $ranksPerPod -}}
  {{- if $groupsPerPod }}{{ $podsPerGroup = divf 1 $groupsPerPod }}{{ end -}}
  {{- $replicas := .replicas | default (dig "min_replicas" 1 .) -}}
  {{- $fewest = addf $fewest (mulf $podsPerGroup $replicas) -}}
  {{- $most = addf $most (mulf $podsPerGroup (.max_replicas | default $replicas)) -}}
  {{- $drain = maxf $drain .drain_timeout -}}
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
    {{- $args := omit . "routing" "max_queued_requests" "queue_timeout" "replicas" "max_images" "allowed_media_domains" }}
    args: {{- set $args "version" $version | toPrettyJson | nindent 6 }}
    deployments:
      - name: groups
        {{- if not .max_replicas }}
        num_replicas: {{ .replicas | default 1 | int }}
        {{- end }}
  {{- end }}
{{- end }}
