{{- if include "warmserve.monitored" . }}
{{- $name := include "warmserve.name" . }}
{{- if and .Values.tls.clientAuth (not .Values.monitoring.tlsConfig.cert) }}
{{- fail "With tls.clientAuth, Prometheus needs a certificate: set cert and keySecret in monitoring.tlsConfig" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "warmserve.metadata" (list . "") | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "warmserve.podLabels" (list . "server") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ .Release.Namespace }}/{{ $name }}
      {{- if .Values.secrets.apiKeys }}
      authorization:
        credentials: {{ include "warmserve.secretRef" (list . "metricsKey") }}
      {{- end }}
      {{- with .Values.tls.secretName }}
      scheme: https
      tlsConfig:
        {{- $trust := dict "serverName" (printf "%s.%s.svc" $name $.Release.Namespace) "ca" (dict "secret" (dict "name" . "key" "ca.crt")) }}
        {{- range $key, $value := $.Values.monitoring.tlsConfig }}
        {{- $_ := set $trust $key $value }}
        {{- end }}
        {{- toYaml $trust | nindent 8 }}
      {{- end }}
{{- end }}
