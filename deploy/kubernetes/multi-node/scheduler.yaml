apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  # A new scheduler fences the old one out, so two at once would only fight.
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: kvkeeper, app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: tls
          secret:
            secretName: kvkeeper-tls
            items: [{key: ca.crt, path: ca.crt}]
        - name: token
          secret: {secretName: kvkeeper-token, defaultMode: 0440}
      containers:
        - name: scheduler
          image: engine
          args: [scheduler, "engine-0.engine:7411", "engine-1.engine:7411"]
          env:
            - {name: KVKEEPER_TLS_CA, value: /run/secrets/tls/ca.crt}
            - {name: KVKEEPER_TOKEN_FILE, value: /run/secrets/token/token}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            - {name: token, mountPath: /run/secrets/token, readOnly: true}
