# One pod for each GPU. Put your engine in place of the demo's two containers.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  serviceName: engine
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels {app.kubernetes.io/name: kvkeeper, app.kubernetes.io/component: engine}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7412"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        # Every container is in this group, so an engine may run as a user of its own.
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: kvkeeper-gpu}
      volumes:
        - name: sockets
          emptyDir: {medium: Memory, sizeLimit: 1Mi}

      initContainers:
        - name: kvkeeper
          # A native sidecar: it starts before the engine, stops after it, and runs on while the
          # kubelet restarts the engine's containers.
          restartPolicy: Always
          image: kvkeeper
          args: [serve]
          env:
            - {name: KVKEEPER_DEVICE, value: cuda}
            - {name: KVKEEPER_SOCKET_GROUP, value: "10001"}
            - {name: KVKEEPER_LISTEN, value: none}
            - {name: KVKEEPER_METRICS_LISTEN, value: "0.0.0.0:7412"}
            - {name: KVKEEPER_HEALTH_LISTEN, value: "0.0.0.0:7413"}
            - {name: KVKEEPER_LOG_FORMAT, value: json}
            # For KVKEEPER_MODEL, if the model is gated.
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          ports:
            - {name: metrics, containerPort: 7412}
            - {name: health, containerPort: 7413}
          startupProbe: {grpc: {port: 7413}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7413}, periodSeconds: 5, timeoutSeconds: 5}
          # A restart loses the cache, so it takes a minute of silence.
          livenessProbe:
            {grpc: {port: 7413}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            claims: [{name: gpu}]
            # No CPU limit: throttling would stall steps.
            requests: {cpu: "1", memory: 4Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &sockets
            - {name: sockets, mountPath: /run/kvkeeper}

      containers:
        - name: worker
          image: kvkeeper
          args: [demo, --role, worker]
          env: &address
            - {name: KVKEEPER_ADDRESS, value: /run/kvkeeper/sockets}
          resources:
            claims: [{name: gpu}]
          securityContext: *confined
          volumeMounts: *sockets

        - name: scheduler
          image: kvkeeper
          args: [demo, --role, scheduler, --forever]
          env: *address
          securityContext: *confined
          volumeMounts: *sockets
