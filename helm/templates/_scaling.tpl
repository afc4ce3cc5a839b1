{{/* The start of a Deployment's spec. */}}
{{- define "weft.replicas" -}}
{{- $surge := hasKey .values "maxSurge" | ternary .values.maxSurge 1 | int -}}
{{- if not (.values.autoscaling).enabled }}
replicas: {{ int .values.replicas }}
{{- end }}
strategy:
  rollingUpdate: {maxSurge: {{ $surge }}, maxUnavailable: {{ eq $surge 0 | ternary 1 0 }}}
selector:
  matchLabels: {{- include "weft.selector" . | nindent 4 }}
{{- end }}

{{/* A part's disruption budget, and its autoscaler if it has one. Errors name its values by its `key`. */}}
{{- define "weft.scaling" -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "weft.metadata" . }}
spec:
  maxUnavailable: {{ .values.maxUnavailable | default 1 | toJson }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "weft.selector" . | nindent 6 }}
{{- if (.values.autoscaling).enabled }}
{{- $autoscaling := .values.autoscaling }}
{{- $key := .key | default .component }}
{{- if gt (int $autoscaling.minReplicas) (int $autoscaling.maxReplicas) }}
  {{- fail (print $key ".autoscaling.minReplicas: is above maxReplicas") }}
{{- end }}
{{- if and .values.gpus (not $autoscaling.metrics) }}
  {{- fail (print $key ".autoscaling.metrics: must be given, since the CPU says nothing of a GPU's load") }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "weft.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "weft.partName" . }}}
  minReplicas: {{ int $autoscaling.minReplicas }}
  maxReplicas: {{ int $autoscaling.maxReplicas }}
  {{- with $autoscaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
  metrics:
    {{- with $autoscaling.metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}
    {{- end }}
{{- end }}
{{- end }}
