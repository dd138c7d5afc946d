{{- if .Values.networkPolicy.enabled }}
# Whoever reaches Ray's ports with its token can run code, so only the release's own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmserve.metadata" (list . "-ray") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmserve.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- if eq .Values.mode "cluster" }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "warmserve.selector" . | nindent 14 }}
  {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmserve.metadata" (list . "-clients") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmserve.podLabels" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8001, protocol: TCP}
        - {port: 8000, protocol: TCP}
      {{- with .Values.networkPolicy.from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
