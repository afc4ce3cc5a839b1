{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{- $part := dict "root" . "component" "test" "values" .Values.controller "annotations" $hook }}
{{- $service := include "weft.name" . }}
{{- /* Each step is a container, since the image has no shell. */}}
{{- $steps := list }}
{{- range include "weft.models" . | fromJsonArray }}
  {{- if .replicas }}
    {{- $name := .name | default .model }}
    {{- $model := print "--model=" $name }}
    {{- $steps = concat $steps (list
      (list "wait" "model" "wait" "--patience=60" "--timeout=240" "--" $name)
      (list "grpc" "generate" $model (printf "--url=http://%s:%v" $service $.Values.service.grpcPort) "--raw" "--max-tokens=8" "The capital of France is")
      (list "http" "bench" $model (printf "--url=http://%s:%v/v1" $service $.Values.service.httpPort) "--workload=single" "--runs=1" "--input-tokens=16" "--output-tokens=8")) }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: Pod
{{ include "weft.metadata" $part }}
spec:
  {{- include "weft.pod" $part | nindent 2 }}
  restartPolicy: Never
  initContainers:
    {{- range $index, $step := $steps }}
    - name: {{ first $step }}-{{ div $index 3 }}
      {{- include "weft.container" $part | nindent 6 }}
      args:
        {{- range rest $step }}
        - {{ include "weft.literal" . }}
        {{- end }}
      env:
        {{- include "weft.adminEnv" $ | nindent 8 }}
        {{- with $.Values.auth.tenants }}
        {{- include "weft.secretEnv" (list "WEFT_API_KEY" (include "weft.credentials" $) (print "api-key-" (first .))) | nindent 8 }}
        {{- end }}
    {{- else }} []
    {{- end }}
  containers:
    - name: status
      {{- include "weft.container" $part | nindent 6 }}
      args: [status, --patience=60]
      env: {{- include "weft.adminEnv" . | nindent 8 }}
