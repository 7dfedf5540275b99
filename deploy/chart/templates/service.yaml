apiVersion: v1
kind: Service
metadata:
  name: {{ include "conan.name" . }}
  labels: {{- include "conan.labels" . | nindent 4 }}
spec:
  selector: {{- include "conan.labels" . | nindent 4 }}
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
    {{- if not (include "conan.protected" .) }}
    - { name: http, port: 8000, targetPort: http }
    {{- end }}
