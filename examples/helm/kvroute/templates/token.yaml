{{- if not .Values.tokenSecret }}
{{- $name := include "kvroute.name" . }}
# An upgrade keeps the token, so that new replicas can copy from the old.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  token: {{ dig "data" "token" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) }}
{{- end }}
