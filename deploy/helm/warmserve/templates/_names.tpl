{{/* Short enough for the suffixes that this chart and KubeRay add. */}}
{{- define "warmserve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-warmserve" .Release.Name) (contains "warmserve" .Release.Name) | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "warmserve.selector" -}}
app.kubernetes.io/name: warmserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT): server, head or worker. */}}
{{- define "warmserve.podLabels" -}}
{{ include "warmserve.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ SUFFIX). It ends inside `labels`, so that a caller can add more. */}}
{{- define "warmserve.metadata" -}}
{{- $ := first . -}}
name: {{ include "warmserve.name" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "warmserve.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "warmserve.image" -}}
{{- $name := list .Values.image.registry .Values.image.repository | compact | join "/" -}}
{{- if .Values.image.digest -}}
{{ $name }}@{{ .Values.image.digest }}
{{- else -}}
{{ $name }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* KubeRay makes this Service. */}}
{{- define "warmserve.headAddress" -}}
{{ include "warmserve.name" . }}-head-svc:6379
{{- end }}

{{/* Takes (list $ KEY), a key of `secrets`. Gives its name and key. */}}
{{- define "warmserve.secretRef" -}}
{{- $ := first . -}}
{{- (get $.Values.secrets (last .)).from | default (dict "name" (include "warmserve.name" $) "key" (last .)) | toJson -}}
{{- end }}

{{- define "warmserve.monitored" -}}
{{- $choice := toString .Values.monitoring.operator -}}
{{- if or (eq $choice "true") (and (eq $choice "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor")) -}}
true
{{- end -}}
{{- end }}
