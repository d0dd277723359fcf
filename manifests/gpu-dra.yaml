# Written by `make manifests` from the chart. Edit that instead.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-dra
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
# From 1.36 on, status.devices needs this as well.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [gpu.nvidia.com]
  verbs: ["associated-node:patch"]
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
# For `gpu-dra doctor`.
- {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-dra}
subjects:
- {kind: ServiceAccount, name: gpu-dra, namespace: gpu-dra}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-dra
  namespace: gpu-dra
  labels:
    app.kubernetes.io/name: gpu-dra
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
data:
  config.yaml: |
    version: v1
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
spec:
  # A cluster without DRAExtendedResource drops this field.
  extendedResourceName: nvidia.com/gpu
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
spec:
  selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-dra
  namespace: gpu-dra
---
# RBAC cannot say "its own node". This does, by the node that a pod's token is bound to.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra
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
    expression: request.userInfo.username == 'system:serviceaccount:gpu-dra:gpu-dra'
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
        o.spec.driver == 'gpu.nvidia.com')
  - message: the driver may write only its own node's devices into a claim's status
    reason: Forbidden
    expression: >-
      variables.resource != 'resourceclaims' || (
        variables.after.status.?allocation == variables.before.status.?allocation &&
        variables.after.status.?reservedFor == variables.before.status.?reservedFor &&
        variables.both.all(a, variables.both.all(b, a.status.?devices.orValue([]).all(d,
          (d.driver == 'gpu.nvidia.com' && d.pool == variables.node) || d in b.status.?devices.orValue([])))))
  - message: the driver may write only its own Node
    reason: Forbidden
    expression: variables.resource != 'nodes' || request.name == variables.node
  - message: the driver may change only the condition GPUNeedsReboot and the labels of the features that are on
    reason: Forbidden
    expression: >-
      variables.resource != 'nodes' || (
        variables.after.spec == variables.before.spec &&
        variables.after.metadata.?annotations == variables.before.metadata.?annotations &&
        variables.after.metadata.?finalizers == variables.before.metadata.?finalizers &&
        variables.after.metadata.?ownerReferences == variables.before.metadata.?ownerReferences &&
        variables.after.status.?capacity == variables.before.status.?capacity &&
        variables.after.status.?allocatable == variables.before.status.?allocatable &&
        variables.after.status.?phase == variables.before.status.?phase &&
        variables.after.status.?addresses == variables.before.status.?addresses &&
        variables.after.status.?daemonEndpoints == variables.before.status.?daemonEndpoints &&
        variables.after.status.?nodeInfo == variables.before.status.?nodeInfo &&
        variables.after.status.?images == variables.before.status.?images &&
        variables.after.status.?volumesInUse == variables.before.status.?volumesInUse &&
        variables.after.status.?volumesAttached == variables.before.status.?volumesAttached &&
        variables.after.status.?config == variables.before.status.?config &&
        variables.after.status.?runtimeHandlers == variables.before.status.?runtimeHandlers &&
        variables.after.status.?features == variables.before.status.?features &&
        variables.after.status.?declaredFeatures == variables.before.status.?declaredFeatures &&
        variables.both.all(a, variables.both.all(b, a.status.?conditions.orValue([]).all(c,
          c.type == 'GPUNeedsReboot' || c in b.status.?conditions.orValue([])))) &&
        variables.labels.all(labels, labels.all(key,
          variables.labels[0][?key] == variables.labels[1][?key])))
  - message: the driver may report events only as its own node
    reason: Forbidden
    expression: variables.resource != 'events' || variables.after.?source.?host.orValue('') == variables.node
  - message: the driver may create or delete only its own node's MPS daemons and monitors
    reason: Forbidden
    expression: >-
      variables.resource != 'pods' || variables.both.all(o, o.spec.?nodeName.orValue('') == variables.node && (
        (request.namespace == 'gpu-dra' && o.metadata.name.startsWith('gpu-dra-mps-') &&
          variables.labels[0][?'app.kubernetes.io/managed-by'].orValue('') == 'gpu-dra' &&
          variables.labels[0][?'app.kubernetes.io/component'].orValue('') == 'mps-daemon')))
  # Or the right to create a pod would lead to every account and secret of the namespace.
  - message: an MPS daemon may have no token, no secret and no volume but the host's folders
    reason: Forbidden
    expression: >-
      variables.resource != 'pods' || request.operation != 'CREATE' || (
        !variables.after.spec.?automountServiceAccountToken.orValue(true) &&
        !has(variables.after.spec.initContainers) &&
        variables.after.spec.?volumes.orValue([]).all(v, has(v.hostPath) || has(v.emptyDir)) &&
        variables.after.spec.containers.all(c,
          !has(c.envFrom) && c.?env.orValue([]).all(e, !e.?valueFrom.?secretKeyRef.hasValue())))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra
spec:
  policyName: gpu-dra
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-dra
  namespace: gpu-dra
  labels:
    app.kubernetes.io/name: gpu-dra
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-dra
      app.kubernetes.io/instance: "gpu-dra"
  updateStrategy:
    rollingUpdate:
      maxSurge: 10%
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpu-dra
        app.kubernetes.io/instance: "gpu-dra"
        app.kubernetes.io/version: "0.1.0"
        gpu-dra/driver: gpu.nvidia.com
      annotations:
        kubectl.kubernetes.io/default-container: driver
    spec:
      serviceAccountName: gpu-dra
      # To name the processes that hold a GPU, and to see whether a claim's containers still run.
      hostPID: true
      # A service's variables could pass for the driver's flags.
      enableServiceLinks: false
      priorityClassName: system-node-critical
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-10de.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0300_10de.present
                operator: In
                values:
                - "true"
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0302_10de.present
                operator: In
                values:
                - "true"
      tolerations:
      - operator: Exists
      containers:
      - name: driver
        image: "gpu-dra:0.1.0"
        imagePullPolicy: IfNotPresent
        command: [gpu-dra, run]
        # Variables and not flags, so that `kubectl exec … gpu-dra status` has them too.
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        - {name: DRIVER_NAME, value: "gpu.nvidia.com"}
        - {name: CONFIG, value: /etc/gpu-dra/config.yaml}
        - {name: HOST_ROOT, value: /host}
        - {name: NVIDIA_DRIVER_ROOT, value: "/"}
        - {name: KUBELET_PLUGINS_DIRECTORY_PATH, value: "/var/lib/kubelet/plugins"}
        - {name: KUBELET_REGISTRAR_DIRECTORY_PATH, value: "/var/lib/kubelet/plugins_registry"}
        - {name: CDI_ROOT, value: "/var/run/cdi"}
        - {name: HTTP_ENDPOINT, value: ":8080"}
        - {name: METRICS_PATH, value: "/metrics"}
        - {name: LOG_LEVEL, value: info}
        # NVIDIA's runtime would mount driver files here, and so keep them from being replaced.
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        securityContext:
          privileged: true
        resources:
          requests:
            cpu: 50m
            memory: 128Mi
        ports:
        - {name: http, containerPort: 8080}
        startupProbe:
          httpGet: {path: /healthz, port: http}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          httpGet: {path: /healthz, port: http}
          periodSeconds: 20
          timeoutSeconds: 10
        readinessProbe:
          httpGet: {path: /readyz, port: http}
          periodSeconds: 5
          timeoutSeconds: 5
        volumeMounts:
        - {name: config, mountPath: /etc/gpu-dra, readOnly: true}
        # The driver root is reached through this. A mount of its own would outlive the GPU Operator's.
        - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
        - {name: dev, mountPath: /host/dev}
        # CSI drivers mount volumes in here, and must be able to unmount them.
        - {name: plugins, mountPath: "/var/lib/kubelet/plugins", mountPropagation: HostToContainer}
        - {name: registrar, mountPath: "/var/lib/kubelet/plugins_registry"}
        - {name: device-plugins, mountPath: "/var/lib/kubelet/device-plugins", readOnly: true}
        - {name: cdi, mountPath: "/var/run/cdi"}
      volumes:
      - {name: config, configMap: {name: gpu-dra}}
      - {name: host, hostPath: {path: /, type: Directory}}
      - {name: dev, hostPath: {path: /dev, type: Directory}}
      - {name: plugins, hostPath: {path: "/var/lib/kubelet/plugins", type: Directory}}
      - {name: registrar, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}}
      - {name: device-plugins, hostPath: {path: "/var/lib/kubelet/device-plugins", type: DirectoryOrCreate}}
      - {name: cdi, hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}}
