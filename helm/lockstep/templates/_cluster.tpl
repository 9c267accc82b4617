{{/* A change to any of this makes a new cluster. Only requests pass through Ray's object store. */}}
{{- define "lockstep.cluster" -}}
{{- $pools := include "lockstep.poolsInUse" . | fromJson -}}
{{- $isElastic := false -}}
{{- range $pools }}{{ if ne .fewestPods .mostPods }}{{ $isElastic = true }}{{ end }}{{ end -}}
rayVersion: 2.61.0
authOptions: {mode: token}
{{- if $isElastic }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ int .Values.workers.idleSeconds }}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
{{- end }}
{{- with .Values.redis }}
{{- if .address }}
gcsFaultToleranceOptions:
  redisAddress: {{ quote .address }}
  {{- with .username }}
  redisUsername: {value: {{ replace "$" "$$" . | quote }}}
  {{- end }}
  {{- if .password.secret }}
  redisPassword:
    valueFrom: {secretKeyRef: {{ include "lockstep.secretKey" .password }}}
  {{- end }}
{{- end }}
{{- end }}
headGroupSpec:
  rayStartParams:
    num-cpus: "0"
    num-gpus: "0"
    object-store-memory: "268435456"
    dashboard-host: 0.0.0.0
  template: {{- include "lockstep.pod" (list . "head" .Values.head) | nindent 4 }}
workerGroupSpecs:
  - groupName: gateways
    replicas: {{ .Values.gateways.pods }}
    minReplicas: {{ .Values.gateways.pods }}
    maxReplicas: {{ .Values.gateways.pods }}
    scaleStrategy: {} # as KubeRay writes it: see _operator.tpl
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
      object-store-memory: "268435456"
      resources: '"{\"lockstep_gateway\": 1}"' # quoted for the shell that KubeRay runs
    template: {{- include "lockstep.pod" (list . "gateways" .Values.gateways) | nindent 6 }}
  {{- range $name, $pool := $pools }}
  - groupName: {{ quote $name }}
    replicas: {{ $pool.fewestPods }}
    minReplicas: {{ $pool.fewestPods }}
    maxReplicas: {{ $pool.mostPods }}
    scaleStrategy: {}
    rayStartParams:
      num-cpus: "{{ $pool.ranksPerPod }}" # Ray counts a CPU rank as one CPU
      num-gpus: "{{ $pool.gpusPerPod }}"
      object-store-memory: "268435456"
      {{- if $.Values.workerPools }}
      resources: '"{\"lockstep_pool_{{ $name }}\": {{ $pool.ranksPerPod }}}"'
      {{- end }}
    template: {{- include "lockstep.pod" (list $ "workers" (set $pool "name" $name)) | nindent 6 }}
  {{- end }}
{{- end }}
