{{- $telemetry := .Values.telemetry }}
{{- $part := dict "root" . "component" "metrics" }}
apiVersion: v1
kind: Service
{{- /* For a Prometheus that goes by annotations. With both ways, everything would be counted twice. */}}
{{- $scrape := dict "prometheus.io/scrape" (not $telemetry.serviceMonitor.enabled | toString) "prometheus.io/port" "9464" }}
{{ include "weft.metadata" (merge (dict "annotations" $scrape) $part) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "weft.selector" (dict "root" .) | nindent 4 }}
    weft-metrics: "true"
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}

{{- if $telemetry.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "weft.metadata" (merge (pick $telemetry.serviceMonitor "labels") $part) }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" $part | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $telemetry.serviceMonitor.interval }}
{{- end }}

{{- if $telemetry.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "weft.metadata" (merge (pick $telemetry.alerts "labels") $part) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if $telemetry.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "weft.metadata" (merge (dict "root" . "component" "dashboards") $telemetry.dashboards) }}
data:
  {{- /* Grafana's sidecar puts the files of all charts into one folder. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  weft-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
