{{- define "kvroute.name" -}}
{{ ternary .Release.Name (printf "%s-kvroute" .Release.Name) (contains "kvroute" .Release.Name) | trunc 56 | trimSuffix "-" }}
{{- end }}

{{- define "kvroute.labels" -}}
{app.kubernetes.io/name: kvroute, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}

{{- define "kvroute.valkeyLabels" -}}
{app.kubernetes.io/name: kvroute-valkey, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}

{{- define "kvroute.discover" -}}
{{- with .Values.engines -}}
{{- if .pool -}}
kubernetes://pool/{{ .pool }}
{{- else if .service -}}
kubernetes://service/{{ .service }}
{{- else -}}
kubernetes://pods:{{ .port }}/{{ required "set engines.pool, .service or .selector" .selector | replace "," "+" }}
{{- end -}}
{{ range .options }},{{ . }}{{ end }}
{{- end -}}
{{- end }}
