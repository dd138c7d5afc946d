{{- if include "warmserve.monitored" . }}
{{- $alerts := .Values.monitoring.alerts }}
{{- $job := printf "job=\"%s/%s\"" .Release.Namespace (include "warmserve.name" .) }}
{{- $text := .Files.Get "files/alerts.yaml" | replace "job=\"warmserve\"" $job }}
{{- range $name, $value := $alerts.thresholds }}
{{- $text = regexReplaceAllLiteral (printf "[0-9.]+ # %s" $name) $text (printf "%v # %s" $value $name) }}
{{- end }}
{{- $rules := list }}
{{- range (first (fromYaml $text).groups).rules }}
{{- if not (has .alert $alerts.disabled) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "warmserve.metadata" (list . "") | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: warmserve
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
