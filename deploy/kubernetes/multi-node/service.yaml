apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  ports:
    - {name: grpc, port: 7411}
