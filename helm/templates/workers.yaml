{{- range $name, $pool := include "weft.pools" . | fromJson }}
{{- $gpus := int $pool.gpus }}
{{- $device := eq $gpus 0 | ternary "cpu" "cuda" }}
{{- if $gpus }}
  {{- $limits := dict "limits" (dict $pool.gpuResource $gpus) }}
  {{- $_ := set $pool "resources" (mergeOverwrite ($pool.resources | default dict) $limits) }}
  {{- $_ := set $pool "tolerations" (append $pool.tolerations (dict "key" $pool.gpuResource "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
{{- $part := dict "root" $ "component" "worker" "pool" $name "values" $pool "device" $device "key" (include "weft.poolKey" (list $ $name)) }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "weft.metadata" $part }}
spec:
  {{- include "weft.replicas" $part | nindent 2 }}
  {{- /* A new worker is ready for the moment before it is given a model to load. */}}
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add $pool.handoverSeconds 600 }}
  template:
    {{- include "weft.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "weft.pod" $part | nindent 6 }}
      {{- include "weft.awaitEtcd" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $pool.handoverSeconds 40 }}
      containers:
        - name: worker
          {{- include "weft.container" $part | nindent 10 }}
          args: [worker, --device={{ $device }}, --labels=pool={{ $name }}]
          env:
            - {name: WEFT_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: WEFT_ADVERTISE, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with $pool.zone }}
            - {name: WEFT_ZONE, value: {{ include "weft.literal" . }}}
            {{- else }}
            - {name: WEFT_ZONE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- end }}
            {{- if and (not $gpus) (not $pool.settings.threads) (($pool.resources).requests).cpu }}
            {{- /* Without a limit, a pod sees all of its node's cores. */}}
            - {name: WEFT_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: "1"}}}
            {{- end }}
            {{- include "weft.roleEnv" $part | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50053}
            - {name: metrics, containerPort: 9464}
          {{- /* Routers go by etcd. Readiness holds upgrades and node drains back while a model loads. */}}
          readinessProbe:
            grpc: {port: 50053, service: weft.internal.v1.Worker}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1
          {{- include "weft.liveness" $ | nindent 10 }}
          {{- /* At SIGTERM a worker gives its model up at once. A drained one serves until its successor does. */}}
          lifecycle:
            preStop:
              exec:
                command:
                  - /usr/local/bin/weft
                  - drain
                  - --patience=15
                  {{- if $pool.maxSurge }}
                  - --wait-for-spare={{ min $pool.handoverSeconds 120 }}
                  {{- end }}
          volumeMounts:
            {{- include "weft.roleMounts" $ | nindent 12 }}
            {{- if $gpus }}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: temporary, mountPath: /tmp}
            {{- end }}
      volumes:
        {{- include "weft.roleVolumes" $part | nindent 8 }}
        {{- if $gpus }}
        {{- /* NCCL may fall back on shared memory, and a container's 64 MB are too few for it. */}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: temporary, emptyDir: {}}
        {{- end }}
{{ include "weft.scaling" $part }}
{{- end }}
