{{- if .Values.collector.enabled }}
{{- $config := mergeOverwrite (.Files.Get "files/otel-collector.yaml" | fromYaml) .Values.collector.config | toYaml }}
{{- $part := dict "root" . "component" "collector" "values" .Values.collector "checksum" (sha256sum $config) }}
apiVersion: v1
kind: ConfigMap
{{ include "weft.metadata" $part }}
data:
  config.yaml: {{ toJson $config }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "weft.metadata" $part }}
spec:
  selector:
    matchLabels: {{- include "weft.selector" $part | nindent 6 }}
  template:
    {{- include "weft.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "weft.pod" $part | nindent 6 }}
      containers:
        - name: collector
          {{- include "weft.container" $part | nindent 10 }}
          args: [--config=/etc/collector/config.yaml]
          env: {{ .Values.collector.env | default list | toJson }}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
          readinessProbe:
            tcpSocket: {port: otlp-http}
          volumeMounts:
            - {name: config, mountPath: /etc/collector, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ include "weft.partName" $part }}}}
---
apiVersion: v1
kind: Service
{{ include "weft.metadata" $part }}
spec:
  selector: {{- include "weft.selector" $part | nindent 4 }}
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: kubernetes.io/h2c}
    - {name: otlp-http, port: 4318, appProtocol: http}
    - {name: prometheus, port: 8889, appProtocol: http}
{{- end }}
