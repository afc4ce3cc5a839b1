{{- /* Each is generated once: an upgrade reads it back from the cluster. */}}
{{- if not .Values.auth.existingSecret }}
{{- $name := include "weft.credentials" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $keys := list "cluster-token" }}
{{- range .Values.auth.tenants }}{{ $keys = append $keys (print "api-key-" .) }}{{ end }}
apiVersion: v1
kind: Secret
{{ include "weft.metadata" (dict "root" . "name" $name) }}
data:
  {{- range $keys }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}

{{- if not (or .Values.etcd.endpoints .Values.etcd.tlsSecret) }}
{{- $name := include "weft.etcdSecret" . }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
  {{- /* Nothing renews them, so they don't run out. The authority's key is thrown away. */}}
  {{- $days := 36500 }}
  {{- $authority := genCA (print $name "-authority") $days }}
  {{- $pair := genSignedCert $name nil (list (print "*." (include "weft.etcdDomain" .))) $days $authority }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
{{ include "weft.metadata" (dict "root" . "component" "etcd" "name" $name) }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
