{{- $presets := toJson .Values.router.presets }}
{{- $part := dict "root" . "component" "router" "values" .Values.router "checksum" (sha256sum $presets) }}
apiVersion: apps/v1
kind: Deployment
{{ include "weft.metadata" $part }}
spec:
  {{- include "weft.replicas" $part | nindent 2 }}
  {{- /* Time for the nodes to put a new pod into the Service before an old one leaves. */}}
  minReadySeconds: 5
  template:
    {{- include "weft.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "weft.pod" $part | nindent 6 }}
      {{- include "weft.awaitEtcd" . | nindent 6 }}
      {{- /* The preStop hook, and 30 seconds for open replies. */}}
      terminationGracePeriodSeconds: 50
      containers:
        - name: router
          {{- include "weft.container" $part | nindent 10 }}
          args: [router, --presets=/etc/weft/presets.json]
          env:
            {{- $keys := list }}
            {{- range $index, $tenant := .Values.auth.tenants }}
            {{- $keys = append $keys (printf "$(API_KEY_%d)" $index) }}
            {{- include "weft.secretEnv" (list (print "API_KEY_" $index) (include "weft.credentials" $) (print "api-key-" $tenant)) | nindent 12 }}
            {{- end }}
            {{- with $keys }}
            - {name: WEFT_API_KEYS, value: {{ join "," . | quote }}}
            {{- end }}
            {{- include "weft.roleEnv" $part | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            {{- if .Values.models }}
            httpGet: {path: /health, port: http}
            {{- else }}
            {{- /* /health waits for a model, and `helm install --wait` would wait with it. */}}
            tcpSocket: {port: http}
            {{- end }}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          {{- include "weft.liveness" . | nindent 10 }}
          {{- include "weft.linger" . | nindent 10 }}
          volumeMounts:
            {{- include "weft.roleMounts" . | nindent 12 }}
            - {name: presets, mountPath: /etc/weft, readOnly: true}
      volumes:
        {{- include "weft.roleVolumes" $part | nindent 8 }}
        - {name: presets, configMap: {name: {{ include "weft.partName" $part }}}}
---
apiVersion: v1
kind: ConfigMap
{{ include "weft.metadata" $part }}
data:
  presets.json: {{ toJson $presets }}
---
apiVersion: v1
kind: Service
{{ include "weft.metadata" (merge (dict "name" (include "weft.name" .) "annotations" .Values.service.annotations) $part) }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "weft.selector" $part | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http, appProtocol: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{ include "weft.scaling" $part }}
