{{- $name := include "kvroute.name" . }}
{{- $isPicker := eq .Values.mode "picker" }}
{{- $certificate := and $isPicker .Values.picker.tls .Values.picker.certificateSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ include "kvroute.labels" . }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0} # so that a new replica always has a peer to copy
  selector:
    matchLabels: {{ include "kvroute.labels" . }}
  template:
    metadata:
      labels: {{ include "kvroute.labels" . }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8090"
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownSeconds 15 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "kvroute.labels" . }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvroute
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            - --listen=0.0.0.0:8090
            - {{ printf "--discover=%s" (include "kvroute.discover" .) | quote }}
            - --policies=/etc/kvroute/policies
            - --peer=http://{{ $name }}:8090
            - --shutdown-timeout={{ .Values.shutdownSeconds }}
            - --log-format=json
            {{- if $isPicker }}
            - --picker=0.0.0.0:9002
            - --picker-health=0.0.0.0:9003
            - --picker-endpoints={{ .Values.picker.endpoints }}
            {{- if .Values.picker.tls }}
            - --tls=picker
            {{- end }}
            {{- else }}
            - --proxy=0.0.0.0:8000
            {{- end }}
            {{- if $certificate }}
            - --tls-cert=/etc/kvroute/tls/tls.crt
            - --tls-key=/etc/kvroute/tls/tls.key
            {{- end }}
            {{- if or .Values.valkey.url (gt (int .Values.replicas) 1) }}
            - {{ printf "--load-store=%s" (.Values.valkey.url | default (printf "redis://%s-valkey:6379" $name)) | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: KVROUTE_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ .Values.tokenSecret | default $name }}, key: token}
          ports:
            - {name: control, containerPort: 8090}
            {{- if $isPicker }}
            - {name: grpc-picker, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            {{- else }}
            - {name: proxy, containerPort: 8000}
            {{- end }}
          readinessProbe:
            httpGet: {path: /ready, port: control}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: control}
          lifecycle:
            preStop: # the Service needs a moment to stop sending requests here
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Mount whole directories: the kubelet never updates a subPath.
            - {name: policy, mountPath: /etc/kvroute/policies, readOnly: true}
            {{- if $certificate }}
            - {name: tls, mountPath: /etc/kvroute/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: policy
          configMap: {name: {{ $name }}-policy}
        {{- if $certificate }}
        - name: tls
          secret: {secretName: {{ $certificate }}}
        {{- end }}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "kvroute.labels" . }}
{{- end }}
