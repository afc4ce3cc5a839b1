{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $release := list (dict "podSelector" (dict "matchLabels" (include "weft.selector" (dict "root" .) | fromYaml))) }}
{{- /* For each component: its ports, with the peers that may reach them. No peers means anyone. */}}
{{- $metrics := list (list 9464) $policy.scrapers }}
{{- $rules := dict
  "router" (list (list (list 8000 50051) ($policy.clients | empty | ternary list (concat $policy.clients $release))) $metrics)
  "controller" (list (list (list 50052) $release) $metrics)
  "worker" (list (list (list 50053) $release) $metrics) }}
{{- if not .Values.etcd.endpoints }}
  {{- $_ := set $rules "etcd" (list (list (list 2379 2380) $release) (list (list 2381) $policy.scrapers)) }}
{{- end }}
{{- if .Values.collector.enabled }}
  {{- $_ := set $rules "collector" (list (list (list 4317 4318) $release) (list (list 8889) $policy.scrapers)) }}
{{- end }}
{{- range $component, $allowed := $rules }}
{{- $part := dict "root" $ "component" $component }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "weft.metadata" $part }}
spec:
  podSelector:
    matchLabels: {{- include "weft.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $allowed }}
    - ports:
        {{- range first . }}
        - port: {{ . }}
        {{- end }}
      {{- with last . }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
