# The example's certificate, for clusters with cert-manager. Others run make-certificate.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: self-signed
  namespace: failopen-demo
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: webhook
  namespace: failopen-demo
spec:
  secretName: webhook-server-cert
  # Without it the issuer has no name either, and some clients refuse that.
  commonName: failopen-demo
  dnsNames: [webhook.failopen-demo.svc]
  issuerRef: {name: self-signed}
