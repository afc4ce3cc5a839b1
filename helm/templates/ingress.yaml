{{- /* Only the API's own paths, which leaves /metrics inside the cluster. */}}
{{- $paths := dict "http" (list "/v1" "/tokenize" "/detokenize" "/openapi.json" "/health") "grpc" (list "/") }}
{{- /* ingress-nginx takes bodies of 1 MiB and waits 60 seconds by default. A reply that is not streamed may take longer. */}}
{{- $limits := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" "16m"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600" }}
{{- $protocols := dict "http" dict "grpc" (dict "nginx.ingress.kubernetes.io/backend-protocol" "GRPC") }}
{{- range $port, $ingress := .Values.ingress }}
{{- if $ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "weft.metadata" (dict "root" $ "component" "router" "name" (print (include "weft.name" $) "-" $port) "annotations" (merge dict ($ingress.annotations | default dict) $limits (get $protocols $port))) }}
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
