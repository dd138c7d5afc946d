{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "warmserve.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "warmserve.metadata" (list . "") | nindent 2 }}
data:
  {{- range $key, $secret := .Values.secrets }}
  {{- if $secret.value }}
  {{ $key }}: {{ b64enc $secret.value | quote }}
  {{- else if and (not $secret.from) (has $key (list "adminKey" "metricsKey" "rayToken")) }}
  {{ $key }}: {{ get $before $key | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- end }}
