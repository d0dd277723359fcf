{{- define "gpu-dra.name" -}}
{{- contains "gpu-dra" .Release.Name | ternary .Release.Name (printf "%s-gpu-dra" .Release.Name) | trunc 48 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where two releases of one name would collide. */}}
{{- define "gpu-dra.clusterName" -}}
{{- $name := include "gpu-dra.name" . }}
{{- eq $name .Release.Namespace | ternary $name (printf "%s.%s" $name .Release.Namespace) }}
{{- end }}

{{- define "gpu-dra.selector" -}}
app.kubernetes.io/name: gpu-dra
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpu-dra.labels" -}}
{{ include "gpu-dra.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "gpu-dra.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "gpu-dra.config" -}}
{{- $config := .Values.config | default dict }}
{{- if kindIs "string" $config }}{{ $config }}{{ else }}{{ merge (deepCopy $config) (dict "version" "v1") | toYaml }}{{ end }}
{{- end }}

{{/* The config's value at a path of keys, or nothing. As in the driver, a key's case does not matter. */}}
{{- define "gpu-dra.setting" -}}
{{- $found := include "gpu-dra.config" (first .) | fromYaml }}
{{- with $found.Error }}{{ fail (print "config: " .) }}{{ end }}
{{- range $wanted := rest . }}
  {{- $section := kindIs "map" $found | ternary $found dict }}
  {{- $found = "" }}
  {{- range $key, $value := $section }}
    {{- if eq (lower $key) $wanted }}{{ $found = $value }}{{ end }}
  {{- end }}
{{- end }}
{{- $found | default "" | toString | lower }}
{{- end }}

{{/* The optional features. RBAC and the admission policy both follow these. */}}

{{- define "gpu-dra.nodeLabels" -}}
{{- $labels := .Values.followMigLabel | ternary (list "nvidia.com/mig.config.state") list }}
{{- if has (include "gpu-dra.setting" (list . "health" "pause-dcgm")) (list "true" "yes" "on") }}
  {{- range list "dcgm" "dcgm-exporter" "dcgm-dra" "dcgm-exporter-dra" }}
    {{- $labels = append $labels (print "nvidia.com/gpu.deploy." .) }}
  {{- end }}
{{- end }}
{{- if $labels }}{{ toJson $labels }}{{ end }}
{{- end }}

{{- define "gpu-dra.monitorNamespace" -}}
{{- if not (has (include "gpu-dra.setting" (list . "health" "restart-monitors" "mode")) (list "" "disabled")) }}
  {{- include "gpu-dra.setting" (list . "health" "restart-monitors" "namespace") | required "config: health.restart-monitors.namespace must name the monitors' namespace" }}
{{- end }}
{{- end }}

{{- define "gpu-dra.mps" -}}
{{- if or .Values.mps.enabled (eq (include "gpu-dra.setting" (list . "sharing" "enforcer")) "mps") }}true{{ end }}
{{- end }}

{{- define "gpu-dra.affinity" -}}
{{- $plugin := .Values.kubeletPlugin }}
{{- $also := $plugin.nodeRequirements | default list }}
{{- $terms := list }}
{{- if not .Values.simulate.enabled }}
  {{- range $plugin.gpuNodeLabels }}
    {{- $terms = append $terms (dict "matchExpressions" (prepend $also (dict "key" . "operator" "In" "values" (list "true")))) }}
  {{- end }}
{{- end }}
{{- if and $also (not $terms) }}{{ $terms = list (dict "matchExpressions" $also) }}{{ end }}
{{- if $plugin.affinity }}
  {{- toYaml $plugin.affinity }}
{{- else if $terms }}
  {{- dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms)) | toYaml }}
{{- end }}
{{- end }}
