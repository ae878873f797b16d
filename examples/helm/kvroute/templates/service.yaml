# A new replica reaches a ready peer through the control port.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvroute.name" . }}
  labels: {{ include "kvroute.labels" . }}
spec:
  selector: {{ include "kvroute.labels" . }}
  ports:
    - {name: control, port: 8090}
    {{- if eq .Values.mode "picker" }}
    - {name: grpc-picker, port: 9002, appProtocol: http2}
    {{- else }}
    - {name: proxy, port: 8000}
    {{- end }}
