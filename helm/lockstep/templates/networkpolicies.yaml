{{- if .Values.networkPolicy.enabled }}
# Policies add up: the first shuts out all but the release's own pods, and the others open a port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lockstep.name" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "lockstep.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "lockstep.selector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lockstep.name" . }}-clients
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lockstep.selector" . | nindent 6 }}
      app.kubernetes.io/component: gateways
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
        {{- if .Values.gateways.grpc }}
        - port: 8001
        {{- end }}
      {{- with .Values.networkPolicy.clients }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lockstep.name" . }}-operator
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lockstep.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8265
      from: {{- toYaml .Values.networkPolicy.operator | nindent 8 }}
{{- end }}
