apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "conan.name" . }}
  labels: {{- include "conan.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "conan.labels" . | nindent 6 }}
