# For the Prometheus Operator. It scrapes every pod, in any namespace, with a port of this name.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: failopen
spec:
  namespaceSelector: {any: true}
  selector: {}
  podMetricsEndpoints:
    - port: failopen-admin
