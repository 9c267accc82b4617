{{/* The pod template of a role: head, gateways or workers. Takes (list $ role). */}}
{{- define "lockstep.pod" -}}
{{- $pod := include "lockstep.podAsGiven" . | fromYaml -}}
{{- with $pod.Error }}{{ fail . }}{{ end -}}
{{- include "lockstep.respell" $pod -}}
{{- toYaml $pod -}}
{{- end }}

{{- define "lockstep.podAsGiven" -}}
{{- $root := first . }}{{ $role := last . -}}
{{- $values := $root.Values }}{{ $own := get $values $role -}}
{{- $needs := include "lockstep.needs" $root | fromJson -}}
{{- $hasKeysFile := and (eq $role "gateways") ($values.apiKeysFile).secret -}}
{{- $annotations := deepCopy ($own.annotations | default dict) -}}
{{- /* KubeRay ignores a change to tolerations or to the number of pods, unless more changes with it. */ -}}
{{- with $own.tolerations }}{{ $_ := set $annotations "lockstep/tolerations" (toJson . | sha256sum | trunc 16) }}{{ end -}}
{{- if eq $role "workers" -}}
  {{- $_ := set $annotations "lockstep/pods" (print $needs.fewestPods " to " $needs.mostPods) -}}
{{- else if eq $role "gateways" -}}
  {{- $_ := set $annotations "lockstep/pods" (toString $own.pods) -}}
{{- end -}}
metadata:
  labels:
    {{- include "lockstep.selector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
  {{- with get $own $key }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- if ne $role "head" }}
  automountServiceAccountToken: false
  {{- end }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  terminationGracePeriodSeconds: {{ add $needs.stopSeconds 30 }}
  containers:
    - name: ray
      image: {{ print $values.image.repository ":" ($values.image.tag | default $root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
          {{- /* Only root gains an added capability. Others need the node's memlock limit lifted. */}}
          {{- $mayBeRoot := not (or ($values.podSecurityContext).runAsNonRoot ($values.podSecurityContext).runAsUser) }}
          {{- if and (eq $role "workers") $values.nccl.rdma.resource $mayBeRoot }}
          add: [IPC_LOCK]
          {{- end }}
      resources: {{- include "lockstep.resources" . | nindent 8 }}
      env: {{- include "lockstep.env" . | trim | nindent 8 }}
      {{- if eq $role "head" }}
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: serve, containerPort: 8000} # nothing listens, but KubeRay's own Service needs it
      {{- else if eq $role "gateways" }}
      ports:
        - {name: serve, containerPort: 8000}
        {{- if $own.grpc }}
        - {name: grpc, containerPort: 8001}
        {{- end }}
      {{- end }}
      {{- include "lockstep.probes" $role | nindent 6 }}
      lifecycle:
        preStop:
          exec:
            command: [sh, -c, {{ include "lockstep.preStop" . | quote }}]
      volumeMounts:
        - {name: shared-mem, mountPath: /dev/shm}
        {{- if $values.weights.claim }}
        - {name: weights, mountPath: /models, readOnly: {{ $values.weights.readOnly }}}
        {{- end }}
        {{- if $hasKeysFile }}
        - {name: api-keys, mountPath: /etc/lockstep/keys, readOnly: true} # a subPath is never updated
        {{- end }}
        {{- with $values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: shared-mem
      emptyDir: {medium: Memory, sizeLimit: {{ include "lockstep.sharedMemory" . }}}
    {{- with $values.weights.claim }}
    - name: weights
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- if $hasKeysFile }}
    - name: api-keys
      secret:
        secretName: {{ quote $values.apiKeysFile.secret }}
        items: [{key: {{ quote $values.apiKeysFile.key }}, path: keys.yaml}]
    {{- end }}
    {{- with $values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/* KubeRay's own probes need wget, which the image lacks, and Serve's proxy, which is disabled. */}}
{{- define "lockstep.probes" -}}
livenessProbe: # asks only Ray, so loading a model cannot trip it
  httpGet: {path: /api/healthz, port: 52365}
  initialDelaySeconds: 30
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 60
readinessProbe:
  {{- if eq . "gateways" }}
  httpGet: {path: /v2/health/live, port: 8000} # not /health: a gateway holds calls for a lost group
  {{- else if eq . "workers" }}
  exec: # it has ranks, and all of them serve: a disruption budget counts only such pods
    command:
      - sh
      - -c
      - cd "$LOCKSTEP_RANK_STATES" && [ "$(for pid in *; do [ -d "/proc/$pid" ] && cat "$pid"; done | sort -u)" = serving ]
  {{- else }}
  httpGet: {path: /api/healthz, port: 52365}
  {{- end }}
  periodSeconds: {{ eq . "gateways" | ternary 1 5 }} # a pod whose gateway has died refuses calls
  timeoutSeconds: 5
  failureThreshold: 3
{{- if eq . "gateways" }}
startupProbe: # keeps calls away until every model has first loaded, however long that takes
  httpGet: {path: "/health?all=true", port: 8000}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 1000000
{{- end }}
{{- end }}

{{/* A stream needs all three kinds of pod until it ends. Takes (list $ role). */}}
{{- define "lockstep.preStop" -}}
{{- $role := last . }}{{ $seconds := (include "lockstep.needs" (first .) | fromJson).stopSeconds -}}
{{- if eq $role "gateways" -}}
touch "$LOCKSTEP_DRAIN_FILE"; sleep {{ $seconds }}; rm "$LOCKSTEP_DRAIN_FILE"
{{- else if eq $role "workers" -}}
{{- /* Serve starts successors, and drains each group in time. The raylet ends once its node is empty. */ -}}
ray drain-node --reason=DRAIN_NODE_REASON_PREEMPTION --reason-message=preStop --deadline-remaining-seconds={{ $seconds }}
for second in $(seq {{ $seconds }}); do grep -qsx raylet /proc/[0-9]*/comm || break; sleep 1; done
{{- else -}}
sleep {{ $seconds }}
{{- end -}}
{{- end }}

{{- define "lockstep.env" -}}
{{- $values := (first .).Values }}{{ $role := last . -}}
{{- $env := dict
  "RAY_USAGE_STATS_ENABLED" 0
  "RAY_worker_niceness" 0
  "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD" 0
  "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP" 0 -}}
{{- if $values.weights.claim }}{{ $_ := set $env "HF_HOME" "/models/huggingface" }}{{ end -}}
{{- /* Downloading what a read-only cache lacks would write here too. */ -}}
{{- if $values.weights.readOnly }}{{ $_ := set $env "HF_XET_CACHE" "/tmp/xet" }}{{ end -}}
{{- if eq $role "gateways" }}{{ $_ := set $env "LOCKSTEP_DRAIN_FILE" "/tmp/lockstep-draining" }}{{ end -}}
{{- if eq $role "workers" }}{{ $_ := set $env "LOCKSTEP_RANK_STATES" "/tmp/lockstep-ranks" }}{{ end -}}
{{- if and (eq $role "workers") $values.workers.gpusPerPod -}}
  {{- $nccl := $values.nccl -}}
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
