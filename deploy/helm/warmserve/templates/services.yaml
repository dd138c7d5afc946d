{{- $tls := not (empty .Values.tls.secretName) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "warmserve.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "warmserve.podLabels" (list . "server") | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ ternary "https" "kubernetes.io/h2c" $tls }}
    - name: http
      port: {{ .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ ternary "https" "http" $tls }}
---
# Its name has the address of every ready pod, for gRPC clients that balance their own calls.
apiVersion: v1
kind: Service
metadata: {{- include "warmserve.metadata" (list . "-headless") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "warmserve.podLabels" (list . "server") | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
