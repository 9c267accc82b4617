{{/*
The pod template of a role: head, gateways or workers. It takes (list $ role own), where
`own` is that role's values, or one of `lockstep.poolsInUse`.
*/}}
{{- define "lockstep.pod" -}}
{{- $role := index . 1 }}{{ $own := last . -}}
{{- $pod := include "lockstep.podAsGiven" . | fromYaml -}}
{{- with $pod.Error }}{{ fail . }}{{ end -}}
{{- $path := $own.path | default $role }}{{ $labels := deepCopy $pod.metadata.labels -}}
{{- range $own.podTemplates | default (list $own.podTemplate | compact) -}}
  {{- include "lockstep.patch" (list $pod (deepCopy .)) -}}
{{- end -}}
{{- range $label, $value := $labels -}}
  {{- if ne (dig "metadata" "labels" $label "" $pod) $value -}}
    {{- fail (printf "%s.podTemplate: the chart selects pods by the label %s, so leave it as it is" $path $label) -}}
  {{- end -}}
{{- end -}}
{{- if ne (dig "resources" "limits" "nvidia.com/gpu" 0 (first $pod.spec.containers) | int) (int $own.gpusPerPod) -}}
  {{- fail (printf "%s.podTemplate: GPUs are set by gpusPerPod" $path) -}}
{{- end -}}
{{- /* KubeRay ignores a change to these, or to the number of pods, unless more changes with it. */ -}}
{{- $notes := $pod.metadata.annotations | default dict -}}
{{- range $key, $value := pick $pod.spec "tolerations" "schedulingGates" -}}
  {{- $_ := set $notes (print "lockstep/" $key) (toJson $value | sha256sum | trunc 16) -}}
{{- end -}}
{{- if eq $role "workers" }}{{ $_ := set $notes "lockstep/pods" (print $own.fewestPods " to " $own.mostPods) }}{{ end -}}
{{- if eq $role "gateways" }}{{ $_ := set $notes "lockstep/pods" (toString $own.pods) }}{{ end -}}
{{- $_ := set $pod.metadata "annotations" $notes -}}
{{- include "lockstep.respell" $pod -}}
{{- range concat $pod.spec.containers ($pod.spec.initContainers | default list) -}}
  {{- $resources := .resources | default dict }}{{ $_ := set . "resources" $resources -}}
  {{- /* The API server would take the RayService, and refuse only its pods. */ -}}
  {{- if not .image -}}
    {{- fail (printf "%s.podTemplate: the container %s has no image. The chart's own is named ray" $path .name) -}}
  {{- end -}}
  {{- range $name, $limit := $resources.limits -}}
    {{- if include "lockstep.exceeds" (list (dig "requests" $name "" $resources) $limit) -}}
      {{- fail (printf "%s.resources: the request for %s is above its limit, %v" $path $name $limit) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $pod -}}
{{- end }}

{{- define "lockstep.podAsGiven" -}}
{{- $root := first . }}{{ $role := index . 1 }}{{ $own := last . }}{{ $values := $root.Values -}}
{{- $hasKeysFile := and (eq $role "gateways") ($values.apiKeysFile).secret -}}
metadata:
  labels:
    {{- include "lockstep.selector" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
    {{- if and $values.workerPools $own.name }}
    lockstep/pool: {{ quote $own.name }}
    {{- end }}
  annotations: {{- toYaml ($own.annotations | default dict) | nindent 4 }}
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
  terminationGracePeriodSeconds: {{ add (include "lockstep.stopSeconds" $root) 30 }}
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
          {{- if and $own.gpusPerPod $own.nccl.rdma.resource $mayBeRoot }}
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
