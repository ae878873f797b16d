apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvroute.name" . }}-policy
# An empty table keeps the default score, and makes the directory a policy.
data: {{ toJson (.Values.policy | default (dict "score.lua" "return {}\n")) }}
