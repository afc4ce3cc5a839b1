{{- $etcd := .Values.etcd }}
{{- if and $etcd.tlsSecret $etcd.caSecret }}
  {{- fail "etcd.caSecret: can't go with etcd.tlsSecret, which has the authority too" }}
{{- end }}
{{- if not $etcd.endpoints }}
{{- $part := dict "root" . "component" "etcd" "values" $etcd }}
{{- $name := include "weft.partName" $part }}
{{- $domain := include "weft.etcdDomain" . }}
{{- range $key, $value := pick $etcd "caSecret" "userSecret" }}
  {{- if $value }}{{ fail (printf "etcd.%s: is for your own etcd, so it needs etcd.endpoints" $key) }}{{ end }}
{{- end }}
{{- if and (not $etcd.persistence.enabled) (gt (int $etcd.replicas) 1) }}
  {{- fail "etcd.replicas: must be 1 without etcd.persistence, since a member that lost its data can't rejoin" }}
{{- end }}
{{- $members := list }}
{{- range until (int $etcd.replicas) }}
  {{- $members = append $members (printf "%s-%d=https://%s-%d.%s:2380" $name . $name . $domain) }}
{{- end }}
{{- with (((lookup "apps/v1" "StatefulSet" .Release.Namespace $name).metadata).annotations).members }}
  {{- if ne (int .) (len $members) }}
    {{- fail (printf "etcd.replicas: must stay %s, since the members are fixed at the install" .) }}
  {{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
{{ include "weft.metadata" (merge (dict "annotations" (dict "members" (len $members | toString))) $part) }}
spec:
  replicas: {{ len $members }}
  serviceName: {{ $name }}
  {{- /* No member is ready before most of them run. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "weft.selector" $part | nindent 6 }}
  template:
    {{- include "weft.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "weft.pod" $part | nindent 6 }}
      containers:
        - name: etcd
          {{- include "weft.container" $part | nindent 10 }}
          command:
            - etcd
            - --name=$(POD)
            - --data-dir=/data/etcd
            - --initial-cluster={{ join "," $members }}
            - --initial-advertise-peer-urls=https://$(POD).{{ $domain }}:2380
            - --advertise-client-urls=https://$(POD).{{ $domain }}:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-retention=1h
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/etc/etcd/ca.crt
            - --{{ . }}cert-file=/etc/etcd/tls.crt
            - --{{ . }}key-file=/etc/etcd/tls.key
            {{- end }}
            {{- /* The authority vouches for a peer. Its address is new after each restart, and DNS lags. */}}
            - --experimental-peer-skip-client-san-verification
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- with $etcd.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: health, containerPort: 2381}
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: certificates, mountPath: /etc/etcd, readOnly: true}
      volumes:
        - {name: certificates, secret: {secretName: {{ include "weft.etcdSecret" . | quote }}}}
        {{- if not $etcd.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
  {{- if $etcd.persistence.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $etcd.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $etcd.persistence.size }}}
  {{- end }}
---
apiVersion: v1
kind: Service
{{ include "weft.metadata" $part }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "weft.selector" $part | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
{{ include "weft.scaling" $part }}
{{- end }}
