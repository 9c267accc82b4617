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
{{- with .Values.logLevel }}{{ $_ := set $server "log_level" . }}{{ end -}}
{{- with .Values.logFormat }}{{ $_ := set $server "log_format" . }}{{ end -}}
{{- with .Values.otlpTracesEndpoint }}{{ $_ := set $server "otlp_traces_endpoint" . }}{{ end -}}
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
        graceful_shutdown_timeout_s: {{ add (include "lockstep.drainSeconds" .) 5 }}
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
