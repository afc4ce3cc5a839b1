{{/* A pod template's metadata. A part's `checksum` restarts its pods when a file that they read changes. */}}
{{- define "weft.podMetadata" -}}
metadata:
  labels:
    {{- merge (include "weft.selector" . | fromYaml) (.values.podLabels | default dict) | toYaml | nindent 4 }}
    {{- if has .component (list "router" "controller" "worker") }}
    weft-metrics: "true"
    {{- end }}
  annotations: {{ merge (pick . "checksum") (.values.podAnnotations | default dict) | toJson }}
{{- end }}

{{/* What all pods share. They meet the `restricted` Pod Security Standard. */}}
{{- define "weft.pod" -}}
automountServiceAccountToken: false
{{- /* A Service named weft-metrics would otherwise set WEFT_METRICS_PORT. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick .values "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- if not .values.affinity }}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- include "weft.selector" . | nindent 14 }}
{{- end }}
{{- end }}

{{/* What all containers share. The image is the part's own, or Weft's for the part's `device`. */}}
{{- define "weft.container" -}}
{{- $image := .root.Values.image -}}
{{- $repository := list $image.repository .device | compact | join "-" -}}
image: {{ .values.image | default (print $repository ":" ($image.tag | default .root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ .values.resources | default dict | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Users' text as an argument or a variable, in which Kubernetes would expand $(NAME). */}}
{{- define "weft.literal" -}}
{{ kindIs "string" . | ternary (toString .) (toJson .) | replace "$" "$$" | toJson }}
{{- end }}

{{/* A variable from a Secret. It takes a list of the variable, the Secret and the key. */}}
{{- define "weft.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/* Lets `weft status` and its kin run in a pod with no flags. */}}
{{- define "weft.adminEnv" -}}
- name: WEFT_CONTROLLER
  value: http://{{ include "weft.name" . }}-controller:50052
{{ include "weft.secretEnv" (list "WEFT_CLUSTER_TOKEN" (include "weft.credentials" .) "cluster-token") }}
{{- end }}

{{/* The last part of a router's, controller's or worker's variables. */}}
{{- define "weft.roleEnv" -}}
{{- $values := .root.Values -}}
{{- $etcd := $values.etcd -}}
{{- $collector := $values.collector.enabled | ternary (printf "http://%s-collector:4318" (include "weft.name" .root)) "" -}}
{{- $plain := dict
  "WEFT_ETCD" (include "weft.etcdEndpoints" .root)
  "WEFT_ETCD_PREFIX" $etcd.prefix
  "WEFT_METRICS_PORT" "9464"
  "WEFT_LOG" $values.telemetry.log
  "WEFT_LOG_FORMAT" $values.telemetry.logFormat
  "HF_ENDPOINT" $values.hub.endpoint
  "OTEL_EXPORTER_OTLP_ENDPOINT" ($values.telemetry.otlpEndpoint | default $collector) -}}
{{- if include "weft.etcdSecret" .root -}}
  {{- $_ := set $plain "WEFT_ETCD_CA" "/etc/etcd/ca.crt" -}}
  {{- if not $etcd.caSecret -}}
    {{- $_ := merge $plain (dict "WEFT_ETCD_CERT" "/etc/etcd/tls.crt" "WEFT_ETCD_KEY" "/etc/etcd/tls.key") -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := .values.settings -}}
  {{- $_ := set $plain (print "WEFT_" (snakecase $key | upper)) $value -}}
{{- end -}}
{{- $own := concat $values.telemetry.env (.values.env | default list) -}}
{{- /* Server-side apply refuses a variable that is there twice. */ -}}
{{- range $own }}{{ $_ := unset $plain .name }}{{ end -}}
{{ include "weft.adminEnv" .root }}
{{- range $name, $value := $plain }}
{{- if $value }}
- name: {{ $name }}
  value: {{ include "weft.literal" $value }}
{{- end }}
{{- end }}
{{- with $etcd.userSecret }}
{{ include "weft.secretEnv" (list "WEFT_ETCD_USER" . "username") }}
{{ include "weft.secretEnv" (list "WEFT_ETCD_PASSWORD" . "password") }}
{{- end }}
{{- with $values.hub.tokenSecret }}
{{ include "weft.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- with $own }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The first of a role's mounts, for the volumes below. */}}
{{- define "weft.roleMounts" -}}
- {name: cache, mountPath: /cache}
{{- if .Values.modelVolume }}
- {name: models, mountPath: /models, readOnly: true}
{{- end }}
{{- if include "weft.etcdSecret" . }}
- {name: etcd, mountPath: /etc/etcd, readOnly: true}
{{- end }}
{{- end }}

{{- define "weft.roleVolumes" -}}
- {{ merge (dict "name" "cache") (.values.cache | default (dict "emptyDir" dict)) | toJson }}
{{- with .root.Values.modelVolume }}
- {{ merge (dict "name" "models") . | toJson }}
{{- end }}
{{- with include "weft.etcdSecret" .root }}
- {name: etcd, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{/* A role that can't reach etcd at its start exits, and at an install etcd's volumes take a while. */}}
{{- define "weft.awaitEtcd" -}}
{{- if not .Values.etcd.endpoints -}}
initContainers:
  - name: await-etcd
    {{- include "weft.container" (dict "root" . "values" .Values.etcd) | nindent 4 }}
    command: [etcdctl, get, {{ include "weft.literal" .Values.etcd.prefix }}]
    args:
      - --endpoints={{ include "weft.etcdEndpoints" . }}
      - --command-timeout=30s
      - --cacert=/etc/etcd/ca.crt
      - --cert=/etc/etcd/tls.crt
      - --key=/etc/etcd/tls.key
    volumeMounts:
      - {name: etcd, mountPath: /etc/etcd, readOnly: true}
{{- end }}
{{- end }}

{{/* /live is answered off the engine's thread, so a role that is only busy passes. */}}
{{- define "weft.liveness" -}}
startupProbe:
  httpGet: {path: /live, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /live, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
  {{- /* A process that is stuck hands nothing over. */}}
  terminationGracePeriodSeconds: 10
{{- end }}

{{/* Keeps a pod's ports open until every node has taken it out of its Service. */}}
{{- define "weft.linger" -}}
lifecycle:
  preStop:
    sleep: {seconds: 10}
{{- end }}
