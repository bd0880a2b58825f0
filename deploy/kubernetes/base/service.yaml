# Gives each pod a name of its own: engine-0.engine, engine-1.engine and so on.
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  clusterIP: None
  # The server is up, and worth reaching, while the engine beside it restarts.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: kvkeeper, app.kubernetes.io/component: engine}
  ports:
    - {name: metrics, port: 7412}
