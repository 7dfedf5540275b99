{{- if not (hasKey (.Values.networkPolicy | default dict) "enabled") }}
{{- fail "networkPolicy.enabled is missing: upgrade with --reset-then-reuse-values, not --reuse-values" }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "conan.name" . }}
  labels: {{- include "conan.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "conan.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  # A rule whose `from` is empty admits everyone, so each has at least one peer, or is left out.
  ingress:
    - ports:
        - { protocol: TCP, port: 8001 }
        {{- if not (include "conan.protected" .) }}
        - { protocol: TCP, port: 8000 }
        {{- end }}
      from:
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - podSelector:
            matchLabels: { {{ include "conan.clientLabel" . | quote }}: "true" }
        {{- end }}
    {{- if and (include "conan.metrics" .) .Values.networkPolicy.scrapers }}
    - ports:
        - { protocol: TCP, port: 8002 }
      from: {{- toYaml .Values.networkPolicy.scrapers | nindent 8 }}
    {{- end }}
{{- end }}
