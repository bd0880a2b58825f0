apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  replicas: 2
  template:
    spec:
      volumes:
        - name: tls
          secret: {secretName: kvkeeper-tls, defaultMode: 0440}
        - name: token
          secret: {secretName: kvkeeper-token, defaultMode: 0440}
      initContainers:
        - name: kvkeeper
          env:
            - {name: KVKEEPER_LISTEN, value: "0.0.0.0:7411"}
            - {name: KVKEEPER_TLS_CERT, value: /run/secrets/tls/tls.crt}
            - {name: KVKEEPER_TLS_KEY, value: /run/secrets/tls/tls.key}
            - {name: KVKEEPER_TOKEN_FILE, value: /run/secrets/token/token}
          ports:
            - {name: grpc, containerPort: 7411}
          volumeMounts:
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            - {name: token, mountPath: /run/secrets/token, readOnly: true}
      containers:
        - {name: scheduler, $patch: delete}
        - name: worker
          image: engine
          args: [worker]
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: WORLD_SIZE, value: "2"}
            - {name: MASTER_ADDR, value: engine-0.engine}
