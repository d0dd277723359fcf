{{- if .Values.admissionPolicy.enabled }}
{{- $name := include "gpu-dra.clusterName" . }}
{{- $driver := .Values.driverName }}
# RBAC cannot say "its own node". This does, by the node that a pod's token is bound to.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      resources: [resourceslices, resourceclaims/status]
      operations: [CREATE, UPDATE, DELETE]
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [nodes, nodes/status, pods, events]
      operations: [CREATE, UPDATE, DELETE]
  matchConditions:
  - name: is-the-driver
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpu-dra.name" . }}'
  variables:
  - name: node
    expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  - name: resource
    expression: request.resource.resource
  # dyn, because the type check would hold every rule against every kind.
  - name: after
    expression: dyn(object)
  - name: before
    expression: dyn(oldObject)
  - name: both
    expression: "[dyn(object), dyn(oldObject)].filter(o, o != null)"
  - name: labels
    expression: variables.both.map(o, o.metadata.?labels.orValue({}))
  validations:
  - message: the driver's token must be bound to a pod on a node
    reason: Forbidden
    expression: variables.node != ''
  - message: the driver may write only its own node's slices
    reason: Forbidden
    expression: >-
      variables.resource != 'resourceslices' || variables.both.all(o,
        o.spec.?nodeName.orValue('') == variables.node && o.spec.pool.name == variables.node &&
        o.spec.driver == '{{ $driver }}')
  - message: the driver may write only its own node's devices into a claim's status
    reason: Forbidden
    expression: >-
      variables.resource != 'resourceclaims' || (
        variables.after.status.?allocation == variables.before.status.?allocation &&
        variables.after.status.?reservedFor == variables.before.status.?reservedFor &&
        variables.both.all(a, variables.both.all(b, a.status.?devices.orValue([]).all(d,
          (d.driver == '{{ $driver }}' && d.pool == variables.node) || d in b.status.?devices.orValue([])))))
  - message: the driver may write only its own Node
    reason: Forbidden
    expression: variables.resource != 'nodes' || request.name == variables.node
  - message: the driver may change only the condition GPUNeedsReboot and the labels of the features that are on
    reason: Forbidden
    expression: >-
      variables.resource != 'nodes' || (
        variables.after.spec == variables.before.spec &&
        {{- range list "annotations" "finalizers" "ownerReferences" }}
        variables.after.metadata.?{{ . }} == variables.before.metadata.?{{ . }} &&
        {{- end }}
        {{- range list "capacity" "allocatable" "phase" "addresses" "daemonEndpoints" "nodeInfo" "images" "volumesInUse" "volumesAttached" "config" "runtimeHandlers" "features" "declaredFeatures" }}
        variables.after.status.?{{ . }} == variables.before.status.?{{ . }} &&
        {{- end }}
        variables.both.all(a, variables.both.all(b, a.status.?conditions.orValue([]).all(c,
          c.type == 'GPUNeedsReboot' || c in b.status.?conditions.orValue([])))) &&
        variables.labels.all(labels, labels.all(key,
          {{- with include "gpu-dra.nodeLabels" . }}
          key in {{ . }} ||
          {{- end }}
          variables.labels[0][?key] == variables.labels[1][?key])))
  - message: the driver may report events only as its own node
    reason: Forbidden
    expression: variables.resource != 'events' || variables.after.?source.?host.orValue('') == variables.node
  - message: the driver may create or delete only its own node's MPS daemons and monitors
    reason: Forbidden
    expression: >-
      variables.resource != 'pods' || variables.both.all(o, o.spec.?nodeName.orValue('') == variables.node && (
        {{- with include "gpu-dra.monitorNamespace" . }}
        (request.operation == 'DELETE' && request.namespace == {{ squote . }} &&
          o.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))) ||
        {{- end }}
        (request.namespace == '{{ .Release.Namespace }}' && o.metadata.name.startsWith('gpu-dra-mps-') &&
          variables.labels[0][?'app.kubernetes.io/managed-by'].orValue('') == 'gpu-dra' &&
          variables.labels[0][?'app.kubernetes.io/component'].orValue('') == 'mps-daemon')))
  # Or the right to create a pod would lead to every account and secret of the namespace.
  - message: an MPS daemon may have no token, no secret and no volume but the host's folders
    reason: Forbidden
    expression: >-
      variables.resource != 'pods' || request.operation != 'CREATE' || (
        !variables.after.spec.?automountServiceAccountToken.orValue(true) &&
        !has(variables.after.spec.initContainers) &&
        {{- /* A pod that names none is given those of its account, which the chart does not know. */}}
        {{- with .Values.imagePullSecrets }}
        variables.after.spec.?imagePullSecrets.orValue([]).all(s,
          s.?name.orValue('') in [{{ range $i, $each := . }}{{ if $i }}, {{ end }}'{{ $each.name }}'{{ end }}]) &&
        {{- end }}
        variables.after.spec.?volumes.orValue([]).all(v, has(v.hostPath) || has(v.emptyDir)) &&
        variables.after.spec.containers.all(c,
          !has(c.envFrom) && c.?env.orValue([]).all(e, !e.?valueFrom.?secretKeyRef.hasValue())))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
