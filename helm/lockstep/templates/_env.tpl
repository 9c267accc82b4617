{{/* A container's variables. Takes what `lockstep.pod` does. Process 1's stderr is what `kubectl logs` shows. */}}
{{- define "lockstep.env" -}}
{{- $values := (first .).Values }}{{ $role := index . 1 }}{{ $own := last . -}}
{{- $env := dict
  "LOCKSTEP_LOG_FILE" "/proc/1/fd/2"
  "RAY_USAGE_STATS_ENABLED" 0
  "RAY_worker_niceness" 0
  "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD" 0
  "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP" 0 -}}
{{- if $values.weights.claim }}{{ $_ := set $env "HF_HOME" "/models/huggingface" }}{{ end -}}
{{- /* Downloading what a read-only cache lacks would write here too. */ -}}
{{- if $values.weights.readOnly }}{{ $_ := set $env "HF_XET_CACHE" "/tmp/xet" }}{{ end -}}
{{- if eq $role "gateways" }}{{ $_ := set $env "LOCKSTEP_DRAIN_FILE" "/tmp/lockstep-draining" }}{{ end -}}
{{- if eq $role "workers" }}{{ $_ := set $env "LOCKSTEP_RANK_STATES" "/tmp/lockstep-ranks" }}{{ end -}}
{{- if $own.gpusPerPod -}}
  {{- $nccl := $own.nccl -}}
  {{- $_ := set $env "NCCL_DEBUG" $nccl.debug -}}
  {{- with $nccl.interface }}{{ $_ := set $env "NCCL_SOCKET_IFNAME" . }}{{ end -}}
  {{- with $nccl.rdma.adapters }}{{ $_ := set $env "NCCL_IB_HCA" . }}{{ end -}}
  {{- if not (kindIs "invalid" $nccl.rdma.gidIndex) }}{{ $_ := set $env "NCCL_IB_GID_INDEX" $nccl.rdma.gidIndex }}{{ end -}}
{{- else -}}
  {{- /* Without this, NVIDIA's runtime shows a node's every GPU to a pod that asked for none. */ -}}
  {{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" -}}
{{- end -}}
{{- range $name, $value := $values.env }}{{ $_ := set $env $name $value }}{{ end -}}
{{- range $name, $value := $env }}
{{- /* Kubernetes would expand $(NAME). */}}
- name: {{ quote $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- if $values.hubToken.secret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {{ include "lockstep.secretKey" $values.hubToken }}}
{{- end }}
{{- $keys := include "lockstep.apiKeys" (first .) | fromJson }}
{{- if and (eq $role "gateways") $keys.secret }}
- name: LOCKSTEP_API_KEY
  valueFrom: {secretKeyRef: {{ include "lockstep.secretKey" $keys }}}
{{- end }}
{{- end }}
