{{- if .Values.models }}
{{- $part := dict "root" . "component" "models" "values" .Values.controller }}
{{- /*
A Job can't change, so each revision has its own. It is no hook: with --wait, those run only once the routers are
ready, and the routers wait for a model.
*/}}
{{- $digest := list .Release.Revision .Chart.Version .Values | toJson | sha256sum | trunc 8 }}
{{- $named := merge (dict "name" (print (include "weft.partName" $part) "-" $digest)) $part }}
apiVersion: v1
kind: ConfigMap
{{ include "weft.metadata" $named }}
data:
  models.json: {{ include "weft.models" . | toJson }}
---
apiVersion: batch/v1
kind: Job
{{ include "weft.metadata" $named }}
spec:
  backoffLimit: 4
  template:
    {{- include "weft.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "weft.pod" $part | nindent 6 }}
      restartPolicy: Never
      {{- /* The next revision's Job must not have its work undone by this one. */}}
      terminationGracePeriodSeconds: 1
      containers:
        - name: apply
          {{- include "weft.container" $part | nindent 10 }}
          args: [model, apply, /etc/weft/models.json, --patience=600{{ if .Values.pruneModels }}, --prune{{ end }}]
          env: {{- include "weft.adminEnv" . | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /etc/weft, readOnly: true}
      volumes:
        - {name: models, configMap: {name: {{ $named.name }}}}
{{- end }}
