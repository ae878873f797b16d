{{- if and (gt (int .Values.replicas) 1) (not .Values.valkey.url) }}
{{- $name := printf "%s-valkey" (include "kvroute.name" .) }}
# Where the replicas share their in-flight load. Nothing in it needs to outlast a restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {{ include "kvroute.valkeyLabels" . }}
  template:
    metadata:
      labels: {{ include "kvroute.valkeyLabels" . }}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: {{ .Values.valkey.image }}
          args: [--save, ""]
          ports:
            - containerPort: 6379
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{ include "kvroute.valkeyLabels" . }}
  ports:
    - port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {{ include "kvroute.valkeyLabels" . }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ include "kvroute.labels" . }}
{{- end }}
