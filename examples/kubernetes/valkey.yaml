# Where the replicas share their in-flight load. Nothing in it needs to outlast a restart.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvroute-valkey
spec:
  selector:
    matchLabels: {app: kvroute-valkey}
  template:
    metadata:
      labels: {app: kvroute-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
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
  name: kvroute-valkey
spec:
  selector: {app: kvroute-valkey}
  ports:
    - port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvroute-valkey
spec:
  podSelector:
    matchLabels: {app: kvroute-valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kvroute}
