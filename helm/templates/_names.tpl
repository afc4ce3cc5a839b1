{{/* Begins every resource's name. It leaves room for a pool's name within 63 characters. */}}
{{- define "weft.name" -}}
{{- $name := contains "weft" .Release.Name | ternary .Release.Name (print .Release.Name "-weft") | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = print "weft-" $name }}{{ end -}}
{{- if gt (len $name) 32 }}{{ $name = print (trunc 26 $name | trimAll "-") "-" (sha256sum $name | trunc 5) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/*
Most helpers take a part: a dict of the `root` context, a `component`, its `values`, and for a worker its `pool`.
*/}}
{{- define "weft.partName" -}}
{{ include "weft.name" .root }}-{{ .component }}{{ with .pool }}-{{ . }}{{ end }}
{{- end }}

{{/* Without a component, it selects all of the release's pods. */}}
{{- define "weft.selector" -}}
app.kubernetes.io/name: weft
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
weft-pool: {{ quote . }}
{{- end }}
{{- end }}

{{/* A part may also have a `name`, a `namespace`, `labels` and `annotations`. */}}
{{- define "weft.metadata" -}}
metadata:
  name: {{ .name | default (include "weft.partName" .) }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  labels:
    {{- include "weft.selector" . | nindent 4 }}
    app.kubernetes.io/version: {{ quote .root.Chart.AppVersion }}
    app.kubernetes.io/managed-by: {{ .root.Release.Service }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "weft.credentials" -}}
{{ .Values.auth.existingSecret | default (print (include "weft.name" .) "-credentials") }}
{{- end }}

{{/* The Secret with etcd's certificates, if there is one. */}}
{{- define "weft.etcdSecret" -}}
{{- $generated := empty .Values.etcd.endpoints | ternary (print (include "weft.name" .) "-etcd") "" -}}
{{ .Values.etcd.tlsSecret | default .Values.etcd.caSecret | default $generated }}
{{- end }}

{{/* Each member of the chart's own etcd has a name under this. */}}
{{- define "weft.etcdDomain" -}}
{{ include "weft.name" . }}-etcd.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "weft.etcdEndpoints" -}}
{{- $urls := .Values.etcd.endpoints -}}
{{- if not $urls -}}
  {{- range until (int .Values.etcd.replicas) -}}
    {{- $urls = append $urls (printf "https://%s-etcd-%d.%s:2379" (include "weft.name" $) . (include "weft.etcdDomain" $)) -}}
  {{- end -}}
{{- end -}}
{{ join "," $urls }}
{{- end }}
