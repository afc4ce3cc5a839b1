{{- /* Only the API's own paths, which leaves /metrics inside the cluster. */}}
{{- $paths := dict "http" (list "/v1" "/tokenize" "/detokenize" "/openapi.json" "/health") "grpc" (list "/") }}
{{- range $port, $ingress := .Values.ingress }}
{{- if $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "weft.metadata" (dict "root" $ "component" "router" "name" (print (include "weft.name" $) "-" $port) "annotations" $ingress.annotations) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- range get $paths $port }}
          - path: {{ . }}
            pathType: {{ contains "." . | ternary "ImplementationSpecific" "Prefix" }}
            backend:
              service: {name: {{ include "weft.name" $ }}, port: {name: {{ $port }}}}
          {{- end }}
{{- else if or $ingress.className $ingress.tlsSecret $ingress.annotations }}
  {{- fail (printf "ingress.%s.host: must be given for the other settings to have an effect" $port) }}
{{- end }}
{{- end }}
