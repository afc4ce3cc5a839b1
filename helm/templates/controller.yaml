{{- $part := dict "root" . "component" "controller" "values" .Values.controller }}
apiVersion: apps/v1
kind: Deployment
{{ include "weft.metadata" $part }}
spec:
  {{- include "weft.replicas" $part | nindent 2 }}
  template:
    {{- include "weft.podMetadata" $part | nindent 4 }}
    spec:
      {{- include "weft.pod" $part | nindent 6 }}
      {{- include "weft.awaitEtcd" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "weft.container" $part | nindent 10 }}
          args: [controller]
          env: {{- include "weft.roleEnv" $part | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "weft.liveness" . | nindent 10 }}
          {{- include "weft.linger" . | nindent 10 }}
          volumeMounts: {{- include "weft.roleMounts" . | nindent 12 }}
      volumes: {{- include "weft.roleVolumes" $part | nindent 8 }}
---
apiVersion: v1
kind: Service
{{ include "weft.metadata" $part }}
spec:
  selector: {{- include "weft.selector" $part | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{ include "weft.scaling" $part }}
