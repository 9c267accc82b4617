# KubeRay's own Service takes in every worker pod, has no gRPC port, and goes with its RayService.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lockstep.name" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.loadBalancerSourceRanges }}
  {{- if ne $.Values.service.type "LoadBalancer" }}{{ fail "service.loadBalancerSourceRanges needs service.type: LoadBalancer" }}{{ end }}
  loadBalancerSourceRanges: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    {{- include "lockstep.selector" . | nindent 4 }}
    app.kubernetes.io/component: gateways
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: serve}
    {{- if .Values.gateways.grpc }}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
