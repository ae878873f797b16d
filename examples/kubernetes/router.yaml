apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvroute
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0} # so that a new replica always has a peer to copy
  selector:
    matchLabels: {app: kvroute}
  template:
    metadata:
      labels: {app: kvroute}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8090"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvroute
          image: kvroute
          args:
            - serve
            - --listen=0.0.0.0:8090
            - --proxy=0.0.0.0:8000
            - --policies=/etc/kvroute/policies
            - --discover=http://vllm-engines:8000
            - --peer=http://kvroute:8090
            - --load-store=redis://kvroute-valkey:6379
            - --index-mb=1024
            - --log-format=json
          env:
            - name: KVROUTE_TOKEN
              valueFrom:
                secretKeyRef: {name: kvroute, key: token}
          ports:
            - {name: proxy, containerPort: 8000}
            - {name: control, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /ready, port: control}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: control}
          lifecycle:
            preStop: # the Service needs a moment to stop sending requests here
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Mount the whole directory: the kubelet never updates a subPath.
            - {name: policy, mountPath: /etc/kvroute/policies, readOnly: true}
      volumes:
        - name: policy
          configMap: {name: kvroute-policy}
---
# Clients use port 8000. A new replica reaches a ready peer through port 8090.
apiVersion: v1
kind: Service
metadata:
  name: kvroute
spec:
  selector: {app: kvroute}
  ports:
    - {name: proxy, port: 8000}
    - {name: control, port: 8090}
