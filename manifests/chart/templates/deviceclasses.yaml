{{- if .Values.deviceClasses.create }}
{{- $driver := .Values.driverName }}
{{- $domain := eq $driver "gpu.nvidia.com" | ternary "nvidia.com" $driver }}
{{- $attributes := printf "device.attributes['%s']" $driver }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $driver }}
spec:
  {{- with .Values.deviceClasses.extendedResourceName }}
  # A cluster without DRAExtendedResource drops this field.
  extendedResourceName: {{ . }}
  {{- end }}
  selectors:
  - cel:
      expression: device.driver == '{{ $driver }}' && {{ $attributes }}.type == 'gpu'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.{{ $domain }}
spec:
  selectors:
  - cel:
      expression: device.driver == '{{ $driver }}' && {{ $attributes }}.type == 'mig'
{{- range .Values.deviceClasses.migProfiles }}
{{- $resource := print "mig-" (replace "+" "." .) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $resource }}.{{ $domain }}
spec:
  extendedResourceName: {{ $domain }}/{{ $resource }}
  selectors:
  - cel:
      expression: >-
        device.driver == '{{ $driver }}' && {{ $attributes }}.type == 'mig' &&
        {{ $attributes }}.profile == '{{ . }}'
{{- end }}
{{- end }}
